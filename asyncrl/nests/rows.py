"""Turning rows into nests with a leading row axis, and back.

`capture` takes a row apart into its *layout* (its containers, shapes and dtypes) and its *cells*
(the bytes of each leaf). Rows with equal layouts can be stacked: `assemble` joins each leaf's cells
into one array, a *column*, and `rebuild` puts the columns back into the containers.
"""

import functools
import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from asyncrl.errors import RequestError
from asyncrl.nests.layouts import (
    TEXT,
    Container,
    Layout,
    Leaf,
    leaves_of,
    plain_keys,
    rebuild,
    rebuild_rows,
    shared_layout,
)
from asyncrl.nests.nest import (
    CONTAINERS,
    MAX_DEPTH,
    RAW_KINDS,
    Array,
    Nest,
    leaves,
    map_leaves,
    plain,
    text_array,
    too_deep,
    tuple_like,
)

_NUMBERS = {
    bool: (Leaf((), np.dtype(bool)), struct.Struct("?").pack),
    int: (Leaf((), np.dtype(np.int64)), struct.Struct("q").pack),
    float: (Leaf((), np.dtype(np.float64)), struct.Struct("d").pack),
}


class UnlikeRows(ValueError):
    """Rows of different layouts."""


def capture(row: Nest, cells: list[Any], depth: int = MAX_DEPTH, lend: float = math.inf) -> Layout:
    """Append the bytes of each leaf of `row` to `cells`, and return its layout.

    An array of `lend` bytes or more may be appended itself, for the caller to copy at once.
    """
    kind = type(row)
    if kind is np.ndarray and (dtype := row.dtype).kind in RAW_KINDS:
        lent = row.nbytes >= lend and row.flags.c_contiguous and dtype.kind not in "Mm"
        cells.append(row if lent else row.tobytes())
        return Leaf(row.shape, dtype)
    if kind in _NUMBERS:
        layout, pack = _NUMBERS[kind]
        try:
            cells.append(pack(row))
        except struct.error:
            raise RequestError("an integer that does not fit int64 cannot be stacked") from None
        return layout
    if kind is tuple or kind is list or kind is dict:
        if depth == 0:
            raise too_deep()
        children = []
        for item in row.values() if kind is dict else row:
            children.append(capture(item, cells, depth - 1, lend))
        if kind is dict:
            return Container(dict, tuple(children), plain_keys(*row))
        return Container(kind, tuple(children))
    if row is None:
        return None
    row = plain(row)
    if isinstance(row, tuple):
        unnamed = capture(tuple(row), cells, depth, lend)
        assert isinstance(unnamed, Container)
        return Container(type(row), unnamed.children)
    if type(row) in (str, bytes):
        row = text_array([row]).reshape(())
    elif isinstance(row, np.generic | complex):
        row = np.asarray(row)
    if type(row) is np.ndarray and row.dtype.hasobject:
        cells.append(list(row.flat))
        return Leaf(row.shape, TEXT)
    return capture(row, cells, depth, lend)


def own_rows(column: Array) -> Iterable[Any]:
    """Rows that own their memory, so that keeping one does not keep them all."""
    return column if column.ndim == 1 else map(np.ndarray.copy, column)


def assemble(layout: Layout, captured: Sequence[Sequence[Any]]) -> Nest:
    """Stack the cells of rows that were captured with one layout, into new arrays."""
    count = len(captured)
    arrays = []
    for index, leaf in enumerate(leaves_of(layout)):
        cells = [row[index] for row in captured]
        if leaf.dtype == TEXT:
            texts = text_array([text for cell in cells for text in cell])
            arrays.append(texts.reshape(count, *leaf.shape))
        else:
            arrays.append(np.ndarray((count, *leaf.shape), leaf.dtype, bytearray().join(cells)))
    return rebuild(layout, iter(arrays))


def stack(rows: Sequence[Nest]) -> Nest:
    """Stack rows along a new leading axis, or raise `UnlikeRows`."""
    captured: list[list[Any]] = [[] for _ in rows]
    layouts = {capture(row, cells, lend=0) for row, cells in zip(rows, captured, strict=True)}
    layout = functools.reduce(shared_layout, layouts) if layouts else None
    if layout is None and layouts != {None}:
        raise UnlikeRows("rows of different shapes cannot be stacked")
    return assemble(layout, captured)


def stack_or_list(rows: Sequence[Nest]) -> Nest:
    try:
        return stack(rows)
    except UnlikeRows:
        return list(rows)


def unstack(batch: Nest, count: int) -> list[Nest]:
    """Cut a batch into rows."""
    columns = (own_rows(leaf) for leaf in leaves(batch) if leaf is not None)
    return list(rebuild_rows(layout_of(batch), columns, count))


def as_batch(nest: Nest, count: int | None = None, depth: int = MAX_DEPTH) -> Nest:
    """Return `nest` with plain arrays for leaves, each with `count` rows if that is given.

    A list of bare numbers or strings has no other row axis, so it counts as one column.
    """
    nest = plain(nest)
    kind = type(nest)
    if kind is list and nest:
        if all(isinstance(item, str | bytes) for item in nest):
            nest = text_array([plain(item) for item in nest])
            kind = np.ndarray
        elif all(isinstance(item, int | float | np.number | np.bool) for item in nest):
            nest = plain(np.array(nest))
            kind = np.ndarray
    if issubclass(kind, CONTAINERS):
        if depth == 0:
            raise too_deep()
        if kind is dict:
            return {key: as_batch(item, count, depth - 1) for key, item in nest.items()}
        items = [as_batch(item, count, depth - 1) for item in nest]
        return items if kind is list else tuple_like(nest, items)
    if nest is None or (kind is np.ndarray and nest.ndim and count in (None, len(nest))):
        return nest
    found = f"shape {nest.shape}" if kind is np.ndarray else f"a bare {kind.__name__}"
    wanted = {None: "rows", 1: "1 row"}.get(count, f"{count} rows")
    raise RequestError(f"every leaf needs a leading axis of {wanted}, but one has {found}")


def capture_columns(
    nest: Nest, columns: list[Array], count: int | None = None, depth: int = MAX_DEPTH
) -> Layout:
    """Append the arrays of `as_batch(nest, count)` to `columns`, and return the layout of a row.

    Every batch and every `many` comes here, so the usual kinds of nest take a single walk.
    """
    if type(nest) is tuple and depth:
        children = [capture_columns(item, columns, count, depth - 1) for item in nest]
        return Container(tuple, tuple(children))
    if type(nest) is dict and depth:
        children = [capture_columns(item, columns, count, depth - 1) for item in nest.values()]
        return Container(dict, tuple(children), plain_keys(*nest))
    nest = plain(nest)
    if type(nest) is np.ndarray and nest.ndim and count in (None, len(nest)):
        columns.append(nest)
        return Leaf(nest.shape[1:], nest.dtype)
    batch = as_batch(nest, count, depth)
    columns += [leaf for leaf in leaves(batch) if leaf is not None]
    return layout_of(batch)


def count_rows(batch: Nest) -> int:
    """The length of the leading axis that all the arrays of a batch share."""
    return shared_length([leaf for leaf in leaves(batch) if leaf is not None])


def shared_length(columns: list[Array]) -> int:
    counts = set(map(len, columns))
    if len(counts) != 1:
        found = f"lengths {sorted(counts)}" if counts else "no array"
        raise RequestError(f"the arrays need leading axes of one length, but there is {found}")
    return counts.pop()


def layout_of(batch: Nest) -> Layout:
    """The layout of each row of a batch."""
    kind = type(batch)
    if kind is np.ndarray:
        return Leaf(batch.shape[1:], batch.dtype)
    if kind is dict:
        return Container(dict, tuple(map(layout_of, batch.values())), plain_keys(*batch))
    return None if batch is None else Container(kind, tuple(map(layout_of, batch)))


def cut(batch: Nest, start: int, stop: int) -> Nest:
    return map_leaves(lambda array: array[start:stop], batch)
