"""What a replay knows of runs of positions: their episodes, and their ids."""

import numpy as np

from asyncrl.nests.nest import Array

_POSITION_BITS = 42


class Episodes:
    """The first position of each episode and the one after its last, oldest first."""

    def __init__(self) -> None:
        self._bounds = np.zeros((2, 16), np.int64)
        self._count = 1  # The empty episode in front saves a case in `around`.

    def reserve(self, count: int, oldest: int) -> None:
        """Make room for `count` more episodes, so that `add` cannot fail."""
        if self._count + count > self._bounds.shape[1]:
            kept = self.since(oldest)
            bounds = np.zeros((2, 2 * len(kept) + count + 16), np.int64)
            bounds[:, 1 : 1 + len(kept)] = kept.T
            self._bounds = bounds
            self._count = 1 + len(kept)

    def add(self, bounds: Array) -> None:
        """`bounds` is (episodes, 2)."""
        self._bounds[:, self._count : self._count + len(bounds)] = bounds.T
        self._count += len(bounds)

    def since(self, oldest: int) -> Array:
        """(episodes, 2), without the steps before `oldest`."""
        bounds = self._bounds[:, : self._count].T
        return np.maximum(bounds[bounds[:, 1] > oldest], oldest)

    def around(self, positions: Array) -> tuple[Array, Array]:
        """The bounds of each position's episode. An item that is in none stands alone."""
        index = self._bounds[0, : self._count].searchsorted(positions, "right") - 1
        starts, stops = self._bounds[:, index]
        inside = positions < stops
        return np.where(inside, starts, positions), np.where(inside, stops, positions + 1)


class Ids:
    """An id is a position, with the number of its *era* in the high bits.

    An era lasts from one start of a server to the next. A server that resumes from a checkpoint
    fills some positions a second time, and the era keeps a late `prioritize` of the old item from
    reaching the new one.
    """

    def __init__(self) -> None:
        self.eras = [(0, 0)]
        """The first position of each era, and its number."""

    def begin(self, era: int, position: int, oldest: int) -> None:
        """Start an era at `position`, and forget those that have no item left."""
        ends = [start for start, _ in self.eras[1:]] + [position]
        kept = [
            (start, number)
            for (start, number), end in zip(self.eras, ends, strict=True)
            if end > max(oldest, start)
        ]
        self.eras = [*kept, (position, era)]

    def newest(self, position: int) -> int:
        """The id of a position in the current era."""
        _, era = self.eras[-1]
        return position + (era << _POSITION_BITS)

    def of(self, positions: Array) -> Array:
        if len(self.eras) == 1:
            return positions + self.newest(0)
        starts, numbers = np.array(self.eras).T
        return positions + (numbers[starts.searchsorted(positions, "right") - 1] << _POSITION_BITS)

    def positions(self, ids: Array) -> Array:
        """An id of the wrong era gives a position that is out of range."""
        if len(self.eras) == 1:
            return ids - self.newest(0)
        positions = ids & ((1 << _POSITION_BITS) - 1)
        return np.where(self.of(positions) == ids, positions, -1)
