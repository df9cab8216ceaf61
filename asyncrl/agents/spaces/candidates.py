"""Reading a Sequence of candidates, of which an action picks one, without torch.

Their number differs from row to row. So a row's candidates travel as one `bytes` value, and nothing
is padded until a batch is made.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import iterate
from numpy.typing import NDArray

import asyncrl
from asyncrl.agents.spaces.observations import (
    FIXED,
    ColumnAt,
    Features,
    Observations,
    Reader,
    has_key,
    part_at,
    parts_of,
    vector_reader,
    without,
)

Flags = NDArray[np.bool]


class Candidates:
    """The candidates of one key of a Dict observation."""

    def __init__(self, seat: asyncrl.Seat, key: str) -> None:
        space, actions = seat.observation_space, seat.action_space
        if not has_key(space, key):
            raise asyncrl.ConfigError(
                f"settings.candidates names {key!r}, which is no key of the observation space "
                f"{space}"
            )
        self.key = key
        self.space: Any = space[key]
        if not isinstance(self.space, spaces.Sequence):
            raise asyncrl.ConfigError(
                f"settings.candidates names {key!r}, whose space must be a Sequence, and not "
                f"{self.space}"
            )
        if not isinstance(actions, spaces.Discrete):
            raise asyncrl.ConfigError(
                f"with settings.candidates an action is an index, so its space must be Discrete, "
                f"and not {actions}"
            )
        self._bound = int(actions.n)
        self.parts = list(parts_of(self.space.feature_space))
        """The leaves of one candidate's space, with their paths."""
        self.others = without(space, [key, "action_mask"])
        """What the built-in network sees besides. A mask would show it the candidates' order."""

    def values_of(self, sequence: Any, path: tuple[Any, ...]) -> Any:
        """One leaf of each candidate, as an array or a list."""
        feature = self.space.feature_space
        if isinstance(feature, FIXED):
            return sequence
        try:
            if not self.space.stack:
                return [part_at(item, path) for item in sequence]
            if isinstance(sequence, list):  # It might pass for a tuple of columns.
                raise TypeError("it is a list")
            if self._is_fixed(path):
                return part_at(sequence, path)
            items = iterate(self.space.stacked_feature_space, sequence)
            return [part_at(item, path) for item in items]
        except (LookupError, TypeError) as error:
            raise self.misfit(error) from None

    def misfit(self, error: Exception) -> asyncrl.ConfigError:
        form = "an array for each leaf" if self.space.stack else "an item for each candidate"
        return asyncrl.ConfigError(
            f"observation[{self.key!r}] does not fit its space, which with stack="
            f"{self.space.stack} has {form}: {error}"
        )

    def count(self, sequence: Any) -> int:
        return len(self.values_of(sequence, self.parts[0][0]))

    def flags(self, counts: Sequence[int], masks: Sequence[Any]) -> NDArray[np.object_]:
        """For each row, a byte for each candidate, which is 1 if the candidate is legal."""
        return np.fromiter(map(self._flags_of, counts, masks), object, len(counts))

    def _flags_of(self, count: int, mask: Any) -> bytes:
        if count > self._bound:
            raise asyncrl.ConfigError(
                f"observation[{self.key!r}] has {count} candidates, and the action space allows "
                f"{self._bound}; give it a larger bound, which costs nothing"
            )
        if mask is None:
            return b"\1" * count
        values = np.ravel(mask)
        flags = values[:count].astype(bool)
        if len(values) not in (count, self._bound) or (flags != values[:count]).any():
            raise asyncrl.ConfigError(
                f"the action mask needs a 1 or a 0 for each of the {count} candidates, or for each "
                f"of the {self._bound} actions, and is {values!r:.200}"
            )
        return flags.tobytes()

    def _is_fixed(self, path: tuple[Any, ...]) -> bool:
        return isinstance(part_at(self.space.feature_space, path), FIXED)


class CandidateObservations(Reader):
    """For the built-in network: the rest of the observation, and then the candidates' vectors."""

    def __init__(self, candidates: Candidates, space: spaces.Dict, channel_axis: str) -> None:
        self.space = space
        others = candidates.others
        self.others = Observations(others, channel_axis) if others.spaces else None
        self._candidates = candidates
        self._parts = [
            (path, *vector_reader(part, (candidates.key,))) for path, part in candidates.parts
        ]
        self.size = sum(size for _, size, _ in self._parts)
        """The length of one candidate's vector."""

    def read(self, column_at: ColumnAt) -> Features:
        sequences = column_at((self._candidates.key,))
        vectors = np.fromiter(map(self._vectors_of, sequences), object, len(sequences))
        return *(self.others.read(column_at) if self.others else ()), vectors

    def _vectors_of(self, sequence: Any) -> bytes:
        leaves = [
            (self._candidates.values_of(sequence, path), read) for path, _, read in self._parts
        ]
        if not any(len(values) for values, _ in leaves):
            return b""
        try:
            columns = [read(values) for values, read in leaves]
            vectors = columns[0] if len(columns) == 1 else np.concatenate(columns, 1)
        except (TypeError, ValueError, asyncrl.ConfigError) as error:
            raise self._candidates.misfit(error) from None
        return vectors.astype(np.float32, copy=False).tobytes()

    def joined(self, column: NDArray[np.object_]) -> NDArray[np.float32]:
        """All the candidates of a batch, one row after the other, as (candidates, size)."""
        return np.frombuffer(bytearray().join(column), np.float32).reshape(-1, self.size)


def padded_flags(column: NDArray[np.object_]) -> tuple[Flags, Flags]:
    """Which places hold a candidate, and which a legal one. Both are (rows, longest).

    A final observation's mask may allow none. It then counts as allowing all, as in `Masks.stack`.
    """
    counts = np.fromiter(map(len, column), np.intp, len(column))
    present = np.arange(max(1, counts.max())) < counts[:, None]
    legal = np.zeros_like(present)
    legal[present] = np.frombuffer(b"".join(column), bool)
    return present, np.where(legal.any(1, keepdims=True), legal, present)


def check_choices(column: NDArray[np.object_]) -> None:
    """Only an episode's last observation may leave nothing to choose."""
    if not all(b"\1" in flags for flags in column):
        raise asyncrl.ConfigError(
            "there is no legal candidate, and the episode has not ended; go on to the next "
            "decision that has one, or add a candidate that waits"
        )


def check_valued(column: NDArray[np.object_]) -> None:
    """No decision is without candidates, so a network never learns the value of having none."""
    if not all(column):
        raise asyncrl.ConfigError(
            "an episode was truncated at an observation without candidates, whose value cannot be "
            "learned; truncate it at the next decision, or terminate it if nothing could follow; "
            "in a game of turns, show a player who waits the candidates that it would have"
        )
