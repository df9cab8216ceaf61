"""Plans: how the rows of one layout are written as bytes, and read back.

A layout is worked out once, and after that its rows travel without any description. The sender
turns each row into bytes, and a message joins them. The receiver `open`s the message into a
*chunk*, which can be sliced between rows, and then either gathers chunks into one batch or takes
the rows out one by one.

- `Packed`: rows of fixed size, each the bytes of its leaves. Nearly all rows are.
- `WithText`: rows that stack, but hold strings, so each is a msgpack list of its leaves.
- `Ragged`: rows whose arrays differ in shape, for `collate` and from `split`. Each is a msgpack
  list of its leaves, with a shape before each array. Numbers stay Python's own.
"""

import functools
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any

import msgpack
import numpy as np
from msgspec.msgpack import encode as to_msgpack  # For a short list, a fifth of `packb`'s time.

from asyncrl.errors import RequestError
from asyncrl.nests.codec import ANY_COUNT, decode, pack, unpack
from asyncrl.nests.layouts import (
    NO_KEYWORDS,
    TEXT,
    Container,
    Layout,
    RaggedLeaf,
    describe_layout,
    leaves_of,
    plain_keys,
    read_layout,
    rebuild,
    rebuild_rows,
)
from asyncrl.nests.nest import MAX_DEPTH, RAW_KINDS, Array, Nest, leaves, too_deep
from asyncrl.nests.rows import assemble, own_rows, unstack

Chunk = Any
"""Some rows: bytes for a `Packed` plan, or else a list with an item for each."""
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]

LARGE_ROW_BYTES = 4096
"""From this size on, copying a row costs more than the Python that handles it."""

_PLAIN = RaggedLeaf("plain")
_NEST = RaggedLeaf("nest")
_PLAIN_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_LONGEST_RECORD = 16  # A longer tuple or dict is taken for data, whose length may vary.
_ARRAY: Callable[..., Array] = np.ndarray


class Plan:
    stacks = True
    """Whether all of its rows have the same shapes."""
    row_bytes = 0
    """The bytes of one row, for a `Packed` plan."""
    width = 1
    """A row's length in a chunk."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.leaves = leaves_of(layout)
        self.description: bytes = msgpack.packb([self.stacks, describe_layout(layout)])
        """What `read_plan` takes."""

    def open(self, payload: Any, count: int, objects: int = ANY_COUNT) -> Chunk:
        """Check that a message's bytes are `count` of these rows, within the limit `objects`."""
        raise NotImplementedError

    def rows(self, chunk: Chunk, count: int) -> Iterable[Nest]:
        """Each row, with arrays that own their memory."""
        raise NotImplementedError

    def read(self, payload: Any, count: int) -> Iterable[Nest]:
        """The rows of a whole message."""
        return self.rows(self.open(payload, count), count)


class Stacked(Plan):
    def row(self, cells: list[Any]) -> bytes:
        """The row whose leaves `capture` has put in `cells`."""
        raise NotImplementedError

    def write(self, batch: Nest, counts: Sequence[int]) -> list[Any]:
        """A batch's rows as one payload for each of `counts`."""
        return self.write_columns([leaf for leaf in leaves(batch) if leaf is not None], counts)

    def write_columns(self, columns: list[Array], counts: Sequence[int]) -> list[Any]:
        """`write`, for a batch that `capture_columns` has taken apart."""
        raise NotImplementedError

    def gather(self, chunks: list[Chunk], count: int, allocate: Allocate = np.empty) -> Nest:
        """Copy the chunks' `count` rows into a new batch."""
        raise NotImplementedError


class Packed(Stacked):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._fields = []
        for leaf in self.leaves:
            shape, dtype = leaf.shape, leaf.dtype
            strides = [dtype.itemsize * math.prod(shape[n + 1 :]) for n in range(len(shape))]
            self._fields.append((shape, dtype, self.row_bytes, strides))
            self.row_bytes += dtype.itemsize * math.prod(shape)
        self.width = self.row_bytes

    row = b"".join  # type: ignore[assignment]

    def open(self, payload: Any, count: int, objects: int = ANY_COUNT) -> Chunk:
        if len(payload) != count * self.row_bytes:
            raise RequestError(
                f"{len(payload):,} bytes are not {count:,} rows of {self.row_bytes:,}"
            )
        return payload

    def rows(self, chunk: Chunk, count: int) -> Iterable[Nest]:
        return rebuild_rows(self.layout, map(own_rows, self._views(chunk, count)), count)

    def write_columns(self, columns: list[Array], counts: Sequence[int]) -> list[Any]:
        if len(columns) == 1:
            data: Any = columns[0].tobytes()
        else:
            data = bytearray(sum(counts) * self.row_bytes)
            self.write_into(data, columns, sum(counts))
        if len(counts) == 1:
            return [data]
        payloads = []
        start = 0
        for count in counts:
            stop = start + count * self.row_bytes
            payloads.append(data[start:stop])
            start = stop
        return payloads

    def write_into(self, memory: Any, columns: list[Array], count: int) -> None:
        for view, column in zip(self._views(memory, count), columns, strict=True):
            view[...] = column

    def gather(self, chunks: list[Chunk], count: int, allocate: Allocate = np.empty) -> Nest:
        if self.row_bytes < LARGE_ROW_BYTES and len(chunks) > 1:
            chunks = [b"".join(chunks)]  # One more copy of few bytes saves NumPy a call for each.
        if len(chunks) == 1 and allocate is np.empty:
            return rebuild(self.layout, map(np.ndarray.copy, self._views(chunks[0], count)))
        columns = []
        for leaf in self.leaves:
            columns.append(allocate((count, *leaf.shape), leaf.dtype))
        start = 0
        for chunk in chunks if self.row_bytes else ():
            stop = start + len(chunk) // self.row_bytes
            for column, view in zip(columns, self._views(chunk, stop - start), strict=True):
                column[start:stop] = view
            start = stop
        return rebuild(self.layout, iter(columns))

    def _views(self, memory: Any, count: int) -> list[Array]:
        """A view of each leaf of all the rows, in place."""
        views = []
        for shape, dtype, offset, strides in self._fields:
            place = memory, offset if count else 0, (self.row_bytes, *strides)
            views.append(np.ndarray((count, *shape), dtype, *place))
        return views


class OneArray(Packed):
    """An answer that is a bare array, or a call that has one as its only argument."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        (leaf,) = self.leaves
        self._shape = leaf.shape
        self._dtype = leaf.dtype
        self._is_call = layout != leaf

    def read(self, payload: Any, count: int) -> Iterable[Nest]:
        if self._is_call or not self._shape or len(payload) != count * self.row_bytes:
            return super().read(payload, count)
        if count == 1:
            return (np.ndarray(self._shape, self._dtype, payload).copy(),)
        return map(np.ndarray.copy, np.ndarray((count, *self._shape), self._dtype, payload))

    def gather(self, chunks: list[Chunk], count: int, allocate: Allocate = np.empty) -> Nest:
        if allocate is not np.empty or self.row_bytes >= LARGE_ROW_BYTES:
            return super().gather(chunks, count, allocate)
        column = np.ndarray((count, *self._shape), self._dtype, bytearray().join(chunks))
        return ((column,), {}) if self._is_call else column


class WithText(Stacked):
    def row(self, cells: list[Any]) -> bytes:
        return to_msgpack([cell.tobytes() if type(cell) is np.ndarray else cell for cell in cells])

    def open(self, payload: Any, count: int, objects: int = ANY_COUNT) -> Chunk:
        rows = _unpack_rows(payload, count, len(self.leaves), objects)
        for cells, leaf in zip(zip(*rows, strict=True), self.leaves, strict=False):
            if leaf.dtype == TEXT:
                _require(cells, {list}, math.prod(leaf.shape))
                _require([text for cell in cells for text in cell], {str, bytes})
            else:
                _require(cells, {bytes}, math.prod(leaf.shape) * leaf.dtype.itemsize)
        return rows

    def rows(self, chunk: Chunk, count: int) -> Iterable[Nest]:
        return unstack(assemble(self.layout, chunk), count)

    def write_columns(self, columns: list[Array], counts: Sequence[int]) -> list[Any]:
        rows = []
        for index in range(sum(counts)):
            # Slices, since one item of an array would lose its dtype's width and byte order.
            slices = [column[index : index + 1] for column in columns]
            rows.append(self.row([list(one.flat) if one.dtype == TEXT else one for one in slices]))
        remaining = iter(rows)
        return [b"".join([next(remaining) for _ in range(count)]) for count in counts]

    def gather(self, chunks: list[Chunk], count: int, allocate: Allocate = np.empty) -> Nest:
        rows = [row for chunk in chunks for row in chunk]
        return assemble(self.layout, rows)


class Ragged(Plan):
    stacks = False

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self._cell_types: list[Any] = []
        self._nests: list[int] = []
        """The places of the cells that hold an encoded nest."""
        for leaf in self.leaves:
            if leaf.kind == "array":
                self._cell_types.append({list})  # its shape
            elif leaf.kind == "nest":
                self._nests.append(len(self._cell_types))
            self._cell_types.append(_PLAIN_TYPES if leaf.kind == "plain" else {bytes})

    def open(self, payload: Any, count: int, objects: int = ANY_COUNT) -> Chunk:
        rows = _unpack_rows(payload, count, len(self._cell_types), objects)
        for cells, types in zip(zip(*rows, strict=True), self._cell_types, strict=False):
            _require(cells, types)
        if len(payload) > objects and self._nests:
            nests = [row[index] for row in rows for index in self._nests]
            _unpack_list(b"".join(nests), len(nests), objects)
        return rows

    def rows(self, chunk: Chunk, count: int) -> Iterable[Nest]:
        if not count:
            return ()
        cells = zip(*chunk, strict=True)
        columns: list[Iterable[Any]] = []
        for leaf in self.leaves:
            kind, dtype = leaf.kind, leaf.dtype
            if kind == "array":
                views: Iterable[Array] = map(_ARRAY, next(cells), repeat(dtype), next(cells))
                columns.append(map(np.ndarray.copy, views))
            elif kind == "scalar":
                columns.append(np.frombuffer(b"".join(next(cells)), dtype, count))
            elif kind == "nest":
                columns.append([decode([cell]) for cell in next(cells)])
            else:
                columns.append(next(cells))
        return rebuild_rows(self.layout, iter(columns), count)


@functools.lru_cache(maxsize=1024)
def stacked_plan(layout: Layout) -> Stacked:
    found = leaves_of(layout)
    if any(leaf.dtype == TEXT for leaf in found):
        return WithText(layout)
    as_a_call = Container(tuple, (Container(tuple, tuple(found)), NO_KEYWORDS))
    if len(found) == 1 and layout in (found[0], as_a_call):
        return OneArray(layout)
    return Packed(layout)


ragged_plan = functools.lru_cache(maxsize=1024)(Ragged)


def capture_ragged(row: Nest, cells: list[Any], depth: int = MAX_DEPTH) -> Layout:
    """Like `capture`, for a `Ragged` plan. `ragged_row(cells)` is then the row."""
    kind = type(row)
    if kind is np.ndarray and (dtype := row.dtype).kind in RAW_KINDS:
        cells.append(row.shape)
        cells.append(row.tobytes())
        return RaggedLeaf("array", dtype)
    if kind is float or (kind is int and -(1 << 63) <= row < 1 << 63) or kind is bool:
        cells.append(row)
        return _PLAIN
    is_record = kind is tuple or (kind is dict and set(map(type, row)) <= {str})
    if is_record and len(row) <= _LONGEST_RECORD:
        if depth == 0:
            raise too_deep()
        children = []
        for item in row.values() if kind is dict else row:
            children.append(capture_ragged(item, cells, depth - 1))
        if kind is dict:
            return Container(dict, tuple(children), plain_keys(*row))
        return Container(tuple, tuple(children))
    if row is None or kind is bytes or (kind is str and row.isascii()):
        cells.append(row)
        return _PLAIN
    if isinstance(row, np.number | np.bool):
        cells.append(row.tobytes())
        return RaggedLeaf("scalar", row.dtype)
    cells.append(pack(row, depth))
    return _NEST


ragged_row = to_msgpack


def write_ragged(rows: Sequence[Nest]) -> tuple[Plan, bytes]:
    """A plan and a payload for any rows. If their layouts differ, each travels as a whole nest."""
    layouts: set[Layout] = set()
    written = []
    for row in rows:
        cells: list[Any] = []
        layouts.add(capture_ragged(row, cells))
        written.append(ragged_row(cells))
    if len(layouts) != 1:
        layouts = {_NEST}
        written = [ragged_row([pack(row)]) for row in rows]
    return ragged_plan(layouts.pop()), b"".join(written)


def read_plan(description: Any, depth: int = MAX_DEPTH, objects: int = ANY_COUNT) -> Plan:
    """The plan of a peer's `description`. It is not cached, since that may be of any size."""
    try:
        stacks, described = unpack(description, objects)
        layout = read_layout(described, stacks is True, depth)
        return (stacked_plan.__wrapped__ if stacks is True else Ragged)(layout)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise RequestError(f"the layout of the rows is malformed: {error!r:.200}") from None


def _unpack_rows(payload: Any, count: int, cells: int, objects: int) -> list[list[Any]]:
    rows = _unpack_list(payload, count, objects)
    _require(rows, {list}, cells)
    return rows


def _unpack_list(items: Any, count: int, objects: int) -> list[Any]:
    try:
        return unpack(struct.pack(">BI", 0xDD, count) + items, objects)  # a msgpack list's header
    except (ValueError, TypeError, LookupError) as error:
        raise RequestError(f"the rows are malformed: {error!r:.200}") from None


def _require(items: Sequence[Any], types: Any, length: int | None = None) -> None:
    fits = set(map(type, items)) <= types and (length is None or set(map(len, items)) <= {length})
    if not fits:
        raise RequestError("the rows do not have the layout of their route")
