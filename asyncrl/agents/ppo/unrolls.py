"""The unroll, which is what actors send to the learner, and how large it is."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import asyncrl
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.spaces.observations import Features

SHORTEST_UNROLL = 8
"""With many actors, versions come so fast that a whole unroll would be too late. It ends early."""


class Unroll(NamedTuple):
    """One key's steps, in sequences. A sequence is of one seat, in one episode."""

    lengths: NDArray[np.intp]  # (sequences,)
    last_features: Features  # (sequences, ...): what followed the last step
    states: NDArray[np.float32] | None  # (sequences, size): the memory before the first step
    features: Features  # (steps, ...)
    masks: NDArray[np.bool] | None  # (steps, width)
    actions: NDArray[Any]  # (steps, size)
    log_probabilities: NDArray[np.float32]  # (steps,), under the version that chose the action
    versions: NDArray[np.int64]  # (steps,)
    rewards: NDArray[np.float32]  # (steps,)
    terminated: NDArray[np.bool]  # (steps,)

    @property
    def steps(self) -> int:
        return len(self.rewards)

    def split(self, share: float) -> tuple["Unroll", "Unroll"]:
        """Between the two sequences where the first part is nearest to this share of the steps."""
        starts = np.append(0, self.lengths.cumsum())
        sequence = int(np.abs(starts - share * self.steps).argmin())
        step = starts[sequence]
        return (
            self._part(slice(sequence), slice(step)),
            self._part(slice(sequence, None), slice(step, None)),
        )

    def _part(self, sequences: slice, steps: slice) -> "Unroll":
        rows = [sequences] * _BY_SEQUENCE + [steps] * (len(self) - _BY_SEQUENCE)
        return Unroll(*map(_rows_of, self, rows))


_BY_SEQUENCE = Unroll._fields.index("features")


class Item(NamedTuple):
    """What fills one slot of the queue: the unrolls of a group of actors."""

    unrolls: dict[str, Unroll]
    """By key."""
    begun_at: dict[str, int]
    """The version that each key first acted with, after the group's last item.

    A move that was made earlier has had to wait for its outcome. It does not count towards the age.
    """


def joined(unrolls: list[Unroll]) -> Unroll:
    if len(unrolls) == 1:
        return unrolls[0]
    if width := max(0 if unroll.masks is None else unroll.masks.shape[1] for unroll in unrolls):
        unrolls = [_with_masks(unroll, width) for unroll in unrolls]
    return Unroll(*map(_joined_columns, zip(*unrolls, strict=True)))


def batches_per_item(settings: Settings) -> int:
    """The most. The next item is played meanwhile, so n batches make a lag of 2n - 1."""
    return 2 if settings.max_lag >= 3 else 1


def group_sizes(config: asyncrl.Config, actors: int, seats_per_actor: int) -> list[int]:
    """A worker's actors play in as few groups as keep their items small enough."""
    settings: Settings = config.settings
    steps = batches_per_item(settings) * settings.batch_size
    groups = math.ceil(actors / max(1, steps // (settings.unroll * seats_per_actor)))
    if config.env.vector:  # One group steps while the model runs for another.
        groups = max(groups, min(2, actors))
    return [len(group) for group in np.array_split(np.arange(actors), groups)]


def _with_masks(unroll: Unroll, width: int) -> Unroll:
    if unroll.masks is not None:
        return unroll
    return unroll._replace(masks=np.ones((unroll.steps, width), bool))


def _rows_of(field: Any, rows: slice) -> Any:
    if isinstance(field, tuple):
        return tuple(column[rows] for column in field)
    return None if field is None else field[rows]


def _joined_columns(fields: tuple[Any, ...]) -> Any:
    if isinstance(fields[0], tuple):
        return tuple(map(np.concatenate, zip(*fields, strict=True)))
    return None if fields[0] is None else np.concatenate(fields)
