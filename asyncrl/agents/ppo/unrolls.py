"""What actors send to the learner: unrolls, the items that hold them, and their sizes."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import asyncrl
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.spaces.observations import Features

SHORTEST_UNROLL = 8
"""The fewest steps of an unroll that is ended early, because versions come too fast."""
SLACK = 1 / 16
"""The share by which a batch may miss its size, rather than wait for an item or split one."""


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
    elapsed: NDArray[np.float32] | None = None  # (steps,): the time that each took
    context_lengths: NDArray[np.intp] | None = None  # (sequences,)
    contexts: Features | None = None  # for a transformer: the steps before each sequence

    @property
    def steps(self) -> int:
        return len(self.rewards)

    def split(self, share: float) -> tuple["Unroll", "Unroll"]:
        """Cut it in two between sequences, so that the first part has about this share of steps."""
        starts = np.append(0, self.lengths.cumsum())
        sequence = int(np.abs(starts - share * self.steps).argmin())
        context = 0 if self.context_lengths is None else self.context_lengths[:sequence].sum()
        cuts = dict.fromkeys(_BY_SEQUENCE, sequence) | {"contexts": context}
        places = [cuts.get(name, starts[sequence]) for name in self._fields]
        return (
            Unroll(*map(_rows_of, self, [slice(place) for place in places])),
            Unroll(*map(_rows_of, self, [slice(place, None) for place in places])),
        )

    def first_sequence(self) -> "Unroll":
        return self.split(self.lengths[0] / self.steps)[0]


_BY_SEQUENCE = "lengths", "last_features", "states", "context_lengths"


class Contexts:
    """Each seat's last steps, from which the learner computes a transformer's memory again."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._last: dict[int, Features] = {}

    def add_to(self, unroll: Unroll, seats: list[int], is_first: list[bool]) -> Unroll:
        """The arguments say of each sequence whose it is, and whether it starts an episode."""
        nothing = _rows_of(unroll.features, slice(0))
        contexts = []
        start = 0
        for seat, starts_episode, length in zip(seats, is_first, unroll.lengths, strict=True):
            contexts.append(nothing if starts_episode else self._last[seat])
            own = _rows_of(unroll.features, slice(start, start + length))
            so_far = _joined_columns((contexts[-1], own))
            self._last[seat] = _rows_of(so_far, slice(-self._steps, None))
            start += length
        return unroll._replace(
            context_lengths=np.array([len(columns[0]) for columns in contexts]),
            contexts=_joined_columns(tuple(contexts)),
        )


class Item(NamedTuple):
    """What fills one slot of the queue: the unrolls of a group of actors."""

    unrolls: dict[str, Unroll]
    """The unroll of each key."""
    begun_at: dict[str, int]
    """For each key, the version of its first model call in this item. The item's age counts from
    it.

    Actions from earlier versions, whose outcomes came late, do not make the item older.
    """


def joined(unrolls: list[Unroll]) -> Unroll:
    if len(unrolls) == 1:
        return unrolls[0]
    if width := max(0 if unroll.masks is None else unroll.masks.shape[1] for unroll in unrolls):
        unrolls = [_with_masks(unroll, width) for unroll in unrolls]
    return Unroll(*map(_joined_columns, zip(*unrolls, strict=True)))


def batches_per_item(settings: Settings) -> int:
    """The most batches in one item. The next is played meanwhile, so n batches lag by 2n - 1."""
    return 2 if settings.max_lag >= 3 else 1


def group_sizes(
    config: asyncrl.Config, actors: int, seats_per_actor: int, ranks: int = 1
) -> list[int]:
    """Split a worker's actors into the fewest groups whose items are small enough."""
    settings: Settings = config.settings
    actors_steps = settings.unroll * seats_per_actor
    if ranks == 1:
        steps = batches_per_item(settings) * settings.batch_size
        groups = math.ceil(actors / max(1, steps // actors_steps))
    else:  # Each rank takes whole items, so one should be about its share of a batch.
        share = (1 + SLACK) * settings.batch_size / ranks
        groups = min(actors, math.ceil(actors * actors_steps / share))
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
