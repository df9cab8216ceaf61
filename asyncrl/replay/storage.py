"""Where a replay's items are stored: in columns while they are alike, and packed once they differ.

Items have positions, which count up for ever. Those from `first` up to `_split` are in the columns,
and those from there up to `stop` are packed one by one. The first item that does not fit the
columns *closes* them: it and all later items are packed. The older items stay in the columns, whose
memory is given back as they are evicted.

An add allocates all that it needs before it changes anything, so an add that fails changes nothing.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from asyncrl.errors import RequestError
from asyncrl.nests.codec import decode, pack
from asyncrl.nests.layouts import leaves_of
from asyncrl.nests.nest import Array, Nest, leaves, map_leaves
from asyncrl.nests.rows import assemble, capture
from asyncrl.replay.columns import BLOCK_BYTES, Columns, release, row_bytes
from asyncrl.replay.ragged import decoded_bytes, pack_rows, stack_alike, stack_windows

_MOST_GROWTH = 80  # the memory of a decoded item, for each of its packed bytes: an empty dict's
_COPIES = 2  # of a ragged sample: decoded, and then stacked or encoded
_ITEM_BYTES = 64  # for a ragged item's places in lists
_DRAW_BYTES = 96  # an item's share, slot, mass, weight, position and id, and their temporaries
_STEP_BYTES = 48  # the position, slot and mask of each step of a window, and their temporaries
_COLUMN_BYTES = 512  # for an array, and for its place in the reply
_SMALL_COLUMN_BYTES = 16 << 10  # A smaller array is copied into the reply, in two steps.


class _TooLarge(Exception):
    """The items of a sample would take `size` bytes, or more."""

    def __init__(self, size: int) -> None:
        self.size = size


class Storage:
    def __init__(self, capacity: int, max_bytes: float) -> None:
        self._capacity = capacity
        self._max_bytes = max_bytes
        self._room = math.inf
        """The most memory that the items of the sample that is being drawn may take."""
        self.clear(0)

    def clear(self, position: int) -> None:
        self.first = self.stop = self._split = position
        self.row_bytes = 0
        """The bytes of one item in the columns."""
        self.column_count = 0
        self.largest_packed = 0
        """The bytes of the largest item that was ever packed."""
        self._columns: Columns | None = None
        self._released = position
        """Closed columns have given back their memory up to this position."""
        self._packed: list[bytes] = []
        """A ring that starts at `_split`, and grows until it has the capacity."""
        self._packed_bytes = 0

    @property
    def nbytes(self) -> int:
        return max(0, self._split - self.first) * self.row_bytes + self._packed_bytes

    @property
    def is_ragged(self) -> bool:
        return self._split < self.stop

    def sample_bytes(self, n: int, steps: int) -> int:
        """About how many bytes a sample of `n` windows moves."""
        return _index_bytes(n, steps) + n * steps * max(self.row_bytes, self.largest_packed)

    def check_sample(self, n: int, steps: int, limit: int) -> None:
        """Refuse a sample whose memory is known beforehand to be over the limit."""
        size = _index_bytes(n, steps)
        if not self.is_ragged:
            items = n * steps * self.row_bytes
            copied = min(items, self.column_count * _SMALL_COLUMN_BYTES)
            size += items + 2 * copied + self.column_count * _COLUMN_BYTES
        if size > limit:
            raise _over_the_limit(n, size, limit)

    @contextlib.contextmanager
    def limiting_sample(self, n: int, steps: int, limit: int) -> Iterator[None]:
        """Limit the memory of a sample in this block.

        Ragged items are measured as they are drawn.
        """
        self.check_sample(n, steps, limit)
        self._room = limit - _index_bytes(n, steps)
        try:
            yield
        except _TooLarge as error:
            raise _over_the_limit(n, _index_bytes(n, steps) + error.size, limit) from None
        finally:
            self._room = math.inf

    def add(self, item: Nest) -> None:
        cells = None if self.is_ragged else self._cells(item)
        if self._columns is None or cells is None:
            self._add([], [pack(item)], self._columns)
            return
        self._columns.put_cells(self.stop % self._capacity, cells)
        self._advance(1)

    def add_many(
        self, batches: list[tuple[Nest, int]], packed: Sequence[bytes] = (), consume: bool = False
    ) -> None:
        """Add each batch's rows, and then the packed items. `consume` is that of `Columns.put`."""
        columns = self._columns
        if columns is None and batches and not self.is_ragged:
            columns = self._new_columns(batches[0][0], must_fit=not packed)
        filled = self.first, self._split
        fitted = []
        items: list[bytes] = []
        for batch, count in batches:
            is_open = not (items or self.is_ragged)
            if columns and is_open and (rows := columns.fit(batch, filled)) is not None:
                fitted.append((rows, count))
            else:
                items += pack_rows(batch, count)
        items += packed
        self._add(fitted, items, columns, consume)

    def evict_before(self, position: int) -> None:
        for evicted in range(max(self.first, self._split), position):
            self._packed_bytes -= len(self._packed[self._index(evicted)])
            self._packed[self._index(evicted)] = b""
        self.first = max(self.first, position)

    def take(self, positions: Array, mask: Array | None) -> Nest:
        """With a mask, each row of `positions` is a window."""
        if self._columns and (not self.is_ragged or positions.max() < self._split):
            if (size := positions.size * self.row_bytes) > self._room:
                raise _TooLarge(size)
            return self._columns.take(positions, mask)
        rows = self._rows(positions.ravel().tolist())
        return stack_alike(rows) if mask is None else stack_windows(rows, mask)

    def batches(self) -> list[Nest]:
        """Views of the items in the columns."""
        return self._columns.views(self.first, self._split) if self._columns else []

    def packed(self) -> list[bytes]:
        return [
            self._packed[self._index(p)] for p in range(max(self.first, self._split), self.stop)
        ]

    def _index(self, position: int) -> int:
        return (position - self._split) % self._capacity

    def _cells(self, item: Nest) -> list[Any] | None:
        """The item's cells, or None if it does not fit the columns.

        The first item defines those.
        """
        cells: list[Any] = []
        try:
            layout = capture(item, cells)
        except RequestError:  # Such as an integer that no column holds. Packing refuses the rest.
            return None
        if self._columns is None:
            self._use(self._new_columns(assemble(layout, [cells]), must_fit=True))
        if self._columns is None:
            return None
        if layout != self._columns.layout:
            row = self._columns.fit(assemble(layout, [cells]), (self.first, self._split))
            if row is None:
                return None
            self._use(self._columns)
            arrays = [leaf for leaf in leaves(row) if leaf is not None]
            pairs = zip(leaves_of(self._columns.layout), arrays, strict=True)
            cells = [array.astype(leaf.dtype).tobytes() for leaf, array in pairs]
        return cells

    def _new_columns(self, batch: Nest, must_fit: bool) -> Columns | None:
        if (size := row_bytes(batch)) is None:
            return None
        if size * self._capacity <= self._max_bytes:
            return Columns(batch, self._capacity)
        if must_fit:
            raise RequestError(
                f"{self._capacity:,} items of {size:,} bytes would be over max_bytes "
                f"({self._max_bytes:,.0f}); lower the capacity to {self._max_bytes // size:,.0f}"
            )
        return None

    def _use(self, columns: Columns | None) -> None:
        self._columns = columns
        self.row_bytes = columns.row_bytes if columns else 0
        self.column_count = columns.count if columns else 0

    def _advance(self, count: int) -> None:
        self.stop = self._split = self.stop + count
        self.first = self._released = max(self.first, self.stop - self._capacity)

    def _add(
        self,
        batches: list[tuple[Nest, int]],
        items: list[bytes],
        columns: Columns | None,
        consume: bool = False,
    ) -> None:
        if items:
            self._reserve(items)
        self._use(columns)
        for batch, count in batches:
            assert columns is not None
            columns.put(self.stop, batch, count, consume)
            self._advance(count)
        if items:
            self._put_packed(items)
            self._release_evicted()

    def _reserve(self, items: list[bytes]) -> None:
        if (size := max(map(len, items))) > self._max_bytes:
            raise RequestError(
                f"an item of {size:,} bytes is over max_bytes ({self._max_bytes:,.0f})"
            )
        length = min(self.stop - self._split + len(items), self._capacity)
        self._packed += [b""] * (length - len(self._packed))
        self.largest_packed = max(self.largest_packed, size)

    def _put_packed(self, items: list[bytes]) -> None:
        for item in items:
            while (
                self.stop - self.first == self._capacity
                or self.nbytes + len(item) > self._max_bytes
            ):
                self.evict_before(self.first + 1)
            self._packed[self._index(self.stop)] = item
            self._packed_bytes += len(item)
            self.stop += 1

    def _release_evicted(self) -> None:
        if self._columns is None or self.first >= self._split:
            self._use(None)
        elif (self.first - self._released) * self.row_bytes >= BLOCK_BYTES:
            map_leaves(release, self._columns.views(self._released, self.first))
            self._released = self.first

    def _rows(self, positions: list[int]) -> list[Nest]:
        """Decode the drawn items. Their size is known only now, so it is checked as they come."""
        most = _ITEM_BYTES + _COPIES * _MOST_GROWTH * self.largest_packed
        is_safe = self._columns is None and most * len(positions) <= self._room
        must_measure = not is_safe and self._room < math.inf
        rows = []
        size = 0
        for position in positions:
            if self._columns and position < self._split:
                row = self._columns.row(position)
            else:
                row = decode([self._packed[self._index(position)]])
            if must_measure:
                size += _ITEM_BYTES + _COPIES * decoded_bytes(row)
                if size > self._room:
                    raise _TooLarge(size)
            rows.append(row)
        return rows


def _index_bytes(n: int, steps: int) -> int:
    """The memory of a sample besides its items."""
    return n * (_DRAW_BYTES + (steps * _STEP_BYTES if steps > 1 else 0))


def _over_the_limit(n: int, size: int, limit: int) -> RequestError:
    return RequestError(
        f"a sample of {n:,} items needs {size:,} bytes or more, which is over the limit "
        f"message_bytes ({limit:,}); draw fewer at a time"
    )
