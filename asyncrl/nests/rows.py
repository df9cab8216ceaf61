"""Turning rows into nests with a leading row axis, and back."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from asyncrl.errors import RequestError
from asyncrl.nests.nest import (
    MAX_DEPTH,
    Array,
    Nest,
    leaves,
    map_leaves,
    plain,
    text_array,
    too_deep,
)

Layout: TypeAlias = Any
"""A row's containers, shapes and dtypes. Rows of one layout can be stacked.

It is None, `(shape, dtype)`, `(tuple or list, children)` or `(dict, children, keys)`.
"""

_TEXT = np.dtype(object)
_NUMBERS = {
    bool: (((), np.dtype(bool)), struct.Struct("?").pack),
    int: (((), np.dtype(np.int64)), struct.Struct("q").pack),
    float: (((), np.dtype(np.float64)), struct.Struct("d").pack),
}


def capture(row: Nest, cells: list[Any], depth: int = MAX_DEPTH) -> Layout:
    """Append a copy of each leaf of `row` to `cells`, and return its layout."""
    row = plain(row)
    kind = type(row)
    if kind is tuple or kind is list or kind is dict:
        if depth == 0:
            raise too_deep()
        if kind is dict:
            return dict, tuple([capture(v, cells, depth - 1) for v in row.values()]), tuple(row)
        return kind, tuple([capture(item, cells, depth - 1) for item in row])
    if row is None:
        return None
    if kind in _NUMBERS:
        layout, pack = _NUMBERS[kind]
        try:
            cells.append(pack(row))
        except struct.error:
            raise RequestError("an integer that does not fit int64 cannot be stacked") from None
        return layout
    array = text_array([row]).reshape(()) if kind is str or kind is bytes else np.asarray(row)
    cells.append(list(array.flat) if array.dtype.hasobject else array.tobytes())
    return array.shape, array.dtype


def assemble(layout: Layout, captured: Sequence[Sequence[Any]]) -> Nest:
    """Stack the cells of rows that were captured with one layout. The arrays are read-only."""
    return _assemble(layout, zip(*captured, strict=True), len(captured))


def _assemble(layout: Any, columns: Iterator[tuple[Any, ...]], count: int) -> Nest:
    if layout is None:
        return None
    if isinstance(layout[0], type):
        children = [_assemble(child, columns, count) for child in layout[1]]
        if layout[0] is dict:
            return dict(zip(layout[2], children, strict=True))
        return layout[0](children)
    shape, dtype = layout
    if dtype == _TEXT:
        return text_array([text for cell in next(columns) for text in cell]).reshape(count, *shape)
    return np.ndarray((count, *shape), dtype, b"".join(next(columns)))


def stack(rows: Sequence[Nest]) -> Nest:
    """Stack rows along a new leading axis, or return them as a list if their layouts differ."""
    captured: list[list[Any]] = [[] for _ in rows]
    layouts = {capture(row, cells) for row, cells in zip(rows, captured, strict=True)}
    if len(layouts) != 1:
        return list(rows)
    return map_leaves(np.ndarray.copy, assemble(layouts.pop(), captured))


def unstack(batch: Nest, count: int) -> list[Nest]:
    """Cut a batch into rows that own their memory, so that keeping one does not keep them all."""
    kind = type(batch)
    if kind is np.ndarray:
        return list(batch) if batch.ndim == 1 else list(map(np.ndarray.copy, batch))
    if not batch:
        return [None if batch is None else kind() for _ in range(count)]
    items = batch.values() if kind is dict else batch
    rows = zip(*[unstack(item, count) for item in items], strict=True)
    if kind is dict:
        return [dict(zip(batch, row, strict=True)) for row in rows]
    return list(rows if kind is tuple else map(list, rows))


def as_batch(nest: Nest, count: int | None = None, depth: int = MAX_DEPTH) -> Nest:
    """Return `nest` with plain arrays for leaves, each with `count` rows if that is given.

    A list of bare numbers or strings has no other row axis, so it counts as one column.
    """
    nest = plain(nest)
    kind = type(nest)
    if kind is list and nest:
        if all(isinstance(item, str | bytes) for item in nest):
            nest, kind = text_array([plain(item) for item in nest]), np.ndarray
        elif all(isinstance(item, int | float | np.number | np.bool) for item in nest):
            nest, kind = plain(np.array(nest)), np.ndarray
    if kind is tuple or kind is list or kind is dict:
        if depth == 0:
            raise too_deep()
        if kind is dict:
            return {key: as_batch(item, count, depth - 1) for key, item in nest.items()}
        return kind([as_batch(item, count, depth - 1) for item in nest])
    if nest is None or (kind is np.ndarray and nest.ndim and count in (None, len(nest))):
        return nest
    found = f"shape {nest.shape}" if kind is np.ndarray else f"a bare {kind.__name__}"
    wanted = "rows" if count is None else f"{count} row{'s' * (count != 1)}"
    raise RequestError(f"every leaf needs a leading axis of {wanted}, but one has {found}")


def count_rows(batch: Nest) -> int:
    """The length of the leading axis that all the arrays of a batch share."""
    counts = {len(leaf) for leaf in leaves(batch) if leaf is not None}
    if len(counts) != 1:
        found = f"lengths {sorted(counts)}" if counts else "no array"
        raise RequestError(f"the arrays need leading axes of one length, but there is {found}")
    return counts.pop()


def layout_of(batch: Nest) -> Layout:
    """The layout of each row of a batch."""
    kind = type(batch)
    if kind is np.ndarray:
        return batch.shape[1:], batch.dtype
    if kind is dict:
        return dict, tuple(map(layout_of, batch.values())), tuple(batch)
    return None if batch is None else (kind, tuple(map(layout_of, batch)))


def concatenate(batches: Sequence[Nest], allocate: Callable[..., Array] = np.empty) -> Nest:
    """Join batches of one layout into new arrays."""

    def join(*arrays: Array) -> Array:
        shape = sum(map(len, arrays)), *arrays[0].shape[1:]
        return np.concatenate(arrays, out=allocate(shape, arrays[0].dtype))

    return map_leaves(join, *batches)


def cut(batch: Nest, start: int, stop: int) -> Nest:
    return map_leaves(lambda array: array[start:stop], batch)
