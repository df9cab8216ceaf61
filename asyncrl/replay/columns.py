"""Items that are alike, as one array for each leaf. An item's row is its slot."""

import ctypes
import functools
import math
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncrl.nests.layouts import Container, Layout, with_any_numbers
from asyncrl.nests.nest import Array, Nest, leaves, map_leaves, plain
from asyncrl.nests.rows import UnlikeRows, cut, layout_of

BLOCK_BYTES = 4 << 20
"""Memory is given back in blocks of this size."""

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def runs(start: int, stop: int, capacity: int, most: int = 0) -> Iterator[tuple[slice, slice]]:
    """The slots of these positions, as runs, since they may wrap around.

    Each run comes with its place among the positions. With `most`, no run is longer than that.
    """
    done = 0
    while start + done < stop:
        slot = (start + done) % capacity
        count = min(stop - start - done, capacity - slot, most or capacity)
        yield slice(slot, slot + count), slice(done, done + count)
        done += count


def slots_of(positions: Array, capacity: int) -> Array:
    """`positions % capacity`. NumPy divides several times as fast as it takes a remainder."""
    return positions - positions // capacity * capacity


def row_bytes(batch: Nest) -> int | None:
    """The size of each row, or None if the rows cannot be stored in columns."""
    arrays = [leaf for leaf in leaves(batch) if leaf is not None]
    if not arrays or any(array.dtype.hasobject for array in arrays):
        return None
    return sum(array.itemsize * math.prod(array.shape[1:]) for array in arrays)


def in_order_of(layout: Layout, nest: Nest) -> Nest:
    """`nest` with the keys of its dicts in the layout's order, wherever they are the same keys."""
    if not isinstance(layout, Container):
        return nest
    kind = layout.kind
    children = layout.children
    keys = layout.keys
    nest = plain(nest)
    # A plain tuple fits a named one, since a checkpoint of format 1 may have no names.
    are_tuples = isinstance(nest, tuple) and issubclass(kind, tuple)
    is_alike = type(nest) is kind or (are_tuples and tuple in (kind, type(nest)))
    if not is_alike or len(nest) != len(children):
        return nest
    if kind is not dict:
        return getattr(kind, "_make", kind)(map(in_order_of, children, nest))
    if set(map(repr, nest)) != set(map(repr, keys)):  # `True` is not the key 1.
        return nest
    return {key: in_order_of(child, nest[key]) for key, child in zip(keys, children, strict=True)}


def _fits(numbers: Array, dtype: np.dtype[Any]) -> bool:
    """Whether the dtype holds each of the numbers exactly."""
    if numbers.dtype == dtype:
        return True
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtype)
        back = cast.astype(numbers.dtype)
    # A wrapped integer comes back as it was, and only its sign shows it.
    return np.array_equal(back, numbers, equal_nan=True) and np.array_equal(cast < 0, numbers < 0)


def exactly_as(numbers: Array, dtype: np.dtype[Any]) -> Array:
    """Raises `UnlikeRows` if a number would change, as an integer beyond 2**53 may in a float."""
    if not _fits(numbers, dtype):
        raise UnlikeRows
    return numbers.astype(dtype, copy=False)


def blank(items: Nest, where: Array) -> None:
    """Zero these rows of every array."""
    for array in leaves(items):
        if array is not None:
            array[where] = "" if array.dtype.hasobject else np.zeros((), array.dtype)


class Columns:
    """An array for each leaf, of the full capacity.

    Pages that were never written take no memory.
    """

    def __init__(self, batch: Nest, capacity: int) -> None:
        self._capacity = capacity
        self._use(map_leaves(lambda a: np.empty((capacity, *a.shape[1:]), a.dtype), batch))

    def _use(self, nest: Nest) -> None:
        self._nest = nest
        self.layout: Layout = layout_of(nest)
        self.row_bytes = row_bytes(nest) or 0
        self._arrays = [leaf for leaf in leaves(nest) if leaf is not None]
        self.count = len(self._arrays)
        self._memory = [(a.reshape(-1).view(np.uint8).data, a[:1].nbytes) for a in self._arrays]

    def fit(self, batch: Nest, filled: tuple[int, int]) -> Nest:
        """The batch as the columns have their rows, or None if its rows are unlike theirs.

        A column of single numbers is widened if the batch's need that, such as from int to float.
        `filled` is the range of the positions that are in use.
        """
        if layout_of(batch) == self.layout:
            return batch
        batch = in_order_of(self.layout, batch)
        if with_any_numbers(layout_of(batch)) != with_any_numbers(self.layout):
            return None
        try:
            self._use(map_leaves(functools.partial(self._widened, filled), self._nest, batch))
        except UnlikeRows:
            return None
        return batch

    def _widened(self, filled: tuple[int, int], column: Array, given: Array) -> Array:
        if np.can_cast(given.dtype, column.dtype, "same_kind") and _fits(given, column.dtype):
            return column
        wider = np.empty(column.shape, np.result_type(column, given))
        for slots, _ in runs(*filled, self._capacity):
            wider[slots] = exactly_as(column[slots], wider.dtype)
        exactly_as(given, wider.dtype)
        return wider

    def put_cells(self, slot: int, cells: list[bytes]) -> None:
        for (memory, size), cell in zip(self._memory, cells, strict=True):
            memory[slot * size : (slot + 1) * size] = cell

    def put(self, position: int, batch: Nest, count: int, consume: bool) -> None:
        """With `consume`, the batch's memory is released as it is copied."""
        if skipped := max(0, count - self._capacity):
            if consume:
                map_leaves(release, cut(batch, 0, skipped))
            batch = cut(batch, skipped, count)
        given = [leaf for leaf in leaves(batch) if leaf is not None]
        most = 1 + BLOCK_BYTES // (1 + self.row_bytes) if consume else 0
        for slots, rows in runs(position + skipped, position + count, self._capacity, most):
            for column, array in zip(self._arrays, given, strict=True):
                column[slots] = array[rows]
                if consume:
                    release(array[rows])

    def take(self, positions: Array, mask: Array | None) -> Nest:
        slots = slots_of(positions, self._capacity)
        items = map_leaves(lambda column: column.take(slots, 0), self._nest)
        if mask is not None:
            blank(items, ~mask)
        return items

    def row(self, position: int) -> Nest:
        return map_leaves(lambda column: column[position % self._capacity].copy(), self._nest)

    def views(self, start: int, stop: int) -> list[Nest]:
        spans = runs(start, stop, self._capacity)
        return [cut(self._nest, slots.start, slots.stop) for slots, _ in spans]


def release(array: Array) -> None:
    """Free the pages that lie wholly inside an array.

    Its values are lost, but it stays readable.
    """
    if array.dtype.hasobject or not (array.flags.c_contiguous and array.flags.writeable):
        return
    address = array.ctypes.data
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    stop = (address + array.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < stop:
        _madvise(start, stop - start, mmap.MADV_DONTNEED)
