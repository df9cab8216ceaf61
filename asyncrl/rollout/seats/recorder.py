"""Sorting the turns of `Seats` into each seat's steps, in order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncrl.nests.nest import Nest, leaves, map_leaves
from asyncrl.rollout.masks import Flags
from asyncrl.rollout.seats.columns import Numbers
from asyncrl.rollout.seats.teams import Ready, Transitions


class Steps(NamedTuple):
    """Sequences of steps, one after the other. A sequence is of one seat, in one episode."""

    lengths: Numbers
    """The number of steps in each sequence."""
    observations: Nest
    """The fields from here to `info` have a row for each step."""
    masks: Flags | None
    notes: Nest
    rewards: NDArray[np.float32]
    terminated: Flags
    truncated: Flags
    info: dict[str, NDArray[np.float64]]
    last_observations: Nest
    """This and `last_masks` have a row for each sequence: what followed its last step."""
    last_masks: Flags | None


class _Seen(NamedTuple):
    """What the ready seats observed in one turn."""

    seats: Numbers
    observations: Nest
    masks: Flags | None


class Recorder:
    """Keeps one team's steps. In each turn call `see`, and then `note`. `take` may come any time.

    A turn only adds its arrays to lists. `take` pairs each transition with what its seat saw.
    """

    def __init__(self, read: Callable[[Any], Nest] = lambda observations: observations) -> None:
        self.steps = 0
        """How many steps have their outcome."""
        self._read = read
        self._seen: list[_Seen] = []
        self._completed: list[Transitions | None] = []
        """Each turn's transitions, in the same order as `_seen`."""
        self._notes: list[Nest] = []
        self._unnoted = 0

    def see(self, ready: Ready) -> Nest:
        """Record a turn. Returns its observations after `read`, as the steps will have them."""
        if self._unnoted:
            raise RuntimeError("the last turn has no notes: call note() after each see()")
        observations = self._read(ready.observations)
        self._seen.append(_Seen(ready.seats, observations, ready.masks))
        self._completed.append(ready.completed)
        self.steps += len(ready.completed.seats)
        self._unnoted = len(ready.seats)
        return observations

    def note(self, notes: Nest) -> None:
        """Record arrays with a row for each ready seat, such as the actions.

        They are not copied.
        """
        for column in leaves(notes):
            if column is not None and getattr(column, "shape", ())[:1] != (self._unnoted,):
                raise ValueError(
                    f"{self._unnoted} seats were ready, and a note has shape {np.shape(column)}"
                )
        self._notes.append(notes)
        self._unnoted = 0

    def take(self, longest: int | None = None) -> Steps:
        """Remove and return the complete steps, in sequences of at most `longest`."""
        if not self.steps:
            raise RuntimeError("no step is complete: look at recorder.steps first")
        completed = [turn for turn in self._completed if turn]
        outcomes = [(t.rewards, t.terminated, t.truncated, t.info) for t in completed]
        rewards, terminated, truncated, info = _joined(outcomes)
        ended = terminated | truncated
        seats = np.concatenate([turn.seats for turn in self._seen])

        # A *place* is that of a seen row, in the order of seats and then of time.
        by_place = np.argsort(seats, kind="stable")
        places = np.searchsorted(self._keys(self._seen)[by_place], self._keys(self._completed)) - 1
        order = np.argsort(places)
        places = places[order]
        lasts = _last_steps(places, ended[order], longest)

        # What ended an episode comes after all the seen rows.
        ends = [turn for turn in completed if (turn.terminated | turn.truncated).any()]
        pieces = [(turn.observations, turn.masks, len(turn.seats)) for turn in self._seen]
        pieces += [self._final_observations(ends)] if ends else []
        observations = _joined([observations for observations, _, _ in pieces])
        masks = _joined_masks([(masks, rows) for _, masks, rows in pieces])
        following = len(seats) + ended.cumsum()[order[lasts]] - 1
        goes_on = ~ended[order[lasts]]
        following[goes_on] = by_place[places[lasts[goes_on]] + 1]

        notes = _joined(self._notes)
        steps = Steps(
            np.diff(lasts, prepend=-1),
            *_rows_of((observations, masks, notes), by_place[places]),
            *_rows_of((rewards, terminated, truncated, info), order),
            *_rows_of((observations, masks), following),
        )

        # Each seat's newest row stays, unless it is complete.
        stays = np.append(np.diff(seats[by_place]) != 0, True)
        stays[places] = False
        kept = np.sort(by_place[stays])
        self._seen = [_Seen(*_rows_of((seats, observations, masks), kept))]
        self._notes = [_rows_of(notes, kept[kept < len(seats) - self._unnoted])]
        self._completed = [None]
        self.steps = 0
        return steps

    def _keys(self, turns: Sequence[_Seen | Transitions | None]) -> Numbers:
        """A sort key for each row, which orders the rows by seat and then by turn."""
        seats = np.concatenate([turn.seats for turn in turns if turn])
        sizes = [len(turn.seats) if turn else 0 for turn in turns]
        return seats * len(turns) + np.repeat(np.arange(len(turns)), sizes)

    def _final_observations(self, turns: list[Transitions]) -> tuple[Nest, Flags | None, int]:
        sizes = [int((turn.terminated | turn.truncated).sum()) for turn in turns]
        observations = self._read(_joined([turn.last_observations for turn in turns]))
        masks = _joined_masks([(t.last_masks, size) for t, size in zip(turns, sizes, strict=True)])
        return observations, masks, sum(sizes)


def _last_steps(places: Numbers, ended: Flags, longest: int | None) -> Numbers:
    """The index of each sequence's last step."""
    is_last = ended | np.append(np.diff(places) != 1, True)
    if longest:
        numbers = np.arange(len(places))
        firsts = np.maximum.accumulate(numbers * np.roll(is_last, 1))
        is_last |= (numbers - firsts + 1) % longest == 0
    return np.flatnonzero(is_last)


def _joined(nests: list[Nest]) -> Nest:
    return map_leaves(lambda *parts: np.concatenate(parts), *nests)


def _joined_masks(pieces: list[tuple[Flags | None, int]]) -> Flags | None:
    """Join pairs of masks and row counts. Rows without a mask get one that allows everything."""
    width = next((masks.shape[1] for masks, _ in pieces if masks is not None), None)
    if width is None:
        return None
    return np.concatenate([np.ones((rows, width), bool) if m is None else m for m, rows in pieces])


def _rows_of(nest: Nest, rows: Numbers) -> Nest:
    return map_leaves(lambda column: column[rows], nest)
