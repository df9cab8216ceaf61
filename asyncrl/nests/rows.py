"""Turning rows into nests with a leading row axis, and back.

`capture` takes a row apart into its *layout* (its containers, shapes and dtypes) and its *cells*
(the bytes of each leaf). Rows with equal layouts can be stacked: `assemble` joins each leaf's cells
into one array, a *column*, and `rebuild` puts the columns back into the containers.
"""

import functools
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from asyncrl.errors import RequestError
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

Layout: TypeAlias = Any
"""A row's containers, shapes and dtypes. Rows of one layout can be stacked.

It is None, `(shape, dtype)`, `(tuple or list, children)` or `(dict, children, keys)`. A named
tuple has its stand-in in the place of `tuple`. Layouts are the keys of caches, so two are equal
only if they rebuild the same row.
"""

TEXT = np.dtype(object)
_NUMBERS = {
    bool: (((), np.dtype(bool)), struct.Struct("?").pack),
    int: (((), np.dtype(np.int64)), struct.Struct("q").pack),
    float: (((), np.dtype(np.float64)), struct.Struct("d").pack),
}


def capture(row: Nest, cells: list[Any], depth: int = MAX_DEPTH, lend: float = math.inf) -> Layout:
    """Append the bytes of each leaf of `row` to `cells`, and return its layout.

    An array of `lend` bytes or more may be appended itself, for the caller to copy at once.
    """
    kind = type(row)
    if kind is np.ndarray and (dtype := row.dtype).kind in RAW_KINDS:
        lent = row.nbytes >= lend and row.flags.c_contiguous and dtype.kind not in "Mm"
        cells.append(row if lent else row.tobytes())
        return row.shape, dtype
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
            return dict, tuple(children), plain_keys(*row)
        return kind, tuple(children)
    if row is None:
        return None
    row = plain(row)
    if isinstance(row, tuple):
        _, items = capture(tuple(row), cells, depth, lend)
        return type(row), items
    if type(row) in (str, bytes):
        row = text_array([row]).reshape(())
    elif isinstance(row, np.generic | complex):
        row = np.asarray(row)
    if type(row) is np.ndarray and row.dtype.hasobject:
        cells.append(list(row.flat))
        return row.shape, TEXT
    return capture(row, cells, depth, lend)


class _KeysWithBools(tuple[str | int, ...]):
    """Unlike a tuple, it tells `True` from 1."""

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(repr(self))


@functools.lru_cache(maxsize=1024, typed=True)  # or 1.0 would pass once 1 has
def plain_keys(*keys: Any) -> tuple[str | int, ...]:
    """A dict's keys as they travel, or an error."""
    found = tuple(plain(dict.fromkeys(keys)))
    return _KeysWithBools(found) if bool in map(type, found) else found


def shared_layout(one: Layout, other: Layout) -> Layout:
    """The layout in which rows of these two can be stacked, or None if there is none.

    A plain tuple takes the names of a named one, since a stored nest may have no names.
    """
    if one == other:
        return one
    if one is None or other is None or type(one[0]) is not type or type(other[0]) is not type:
        return None
    if one[0] is tuple and issubclass(other[0], tuple):
        one = other[0], one[1]
    same_kind = one[0] is other[0] or (other[0] is tuple and issubclass(one[0], tuple))
    if not same_kind or len(one[1]) != len(other[1]) or one[2:] != other[2:]:
        return None
    children = []
    for pair in zip(one[1], other[1], strict=True):
        children.append(shared_layout(*pair))
        if children[-1] is None and pair != (None, None):
            return None
    return one[0], tuple(children), *one[2:]


def leaves_of(layout: Layout) -> list[Layout]:
    """The layout of each leaf, in order. None is no leaf."""
    if layout is None:
        return []
    if type(layout[0]) is type:
        return [leaf for child in layout[1] for leaf in leaves_of(child)]
    return [layout]


def rebuild(layout: Layout, leaves: Iterator[Any]) -> Nest:
    """The nest of this layout, with `leaves` in the places of its own."""
    if layout is None:
        return None
    kind = layout[0]
    if type(kind) is not type:
        return next(leaves)
    children = []
    for child in layout[1]:
        children.append(rebuild(child, leaves))
    if kind is dict:
        return dict(zip(layout[2], children, strict=True))
    return kind(children) if kind is tuple or kind is list else tuple.__new__(kind, children)


def rebuild_rows(layout: Layout, columns: Iterator[Iterable[Any]], count: int) -> Iterable[Nest]:
    """`count` nests of this layout. Each column has one leaf of every row.

    No Python runs for a row, which is what makes a large message cheap.
    """
    if layout is None:
        return repeat(None, count)
    kind = layout[0]
    if type(kind) is not type:
        return next(columns)
    children = [rebuild_rows(child, columns, count) for child in layout[1]]
    rows = zip(*children, strict=True) if children else repeat((), count)
    if kind is dict:
        return map(dict, map(zip, repeat(layout[2]), rows))
    if kind is list:
        return map(list, rows)
    return rows if kind is tuple else map(tuple.__new__, repeat(kind), rows)


def own_rows(column: Array) -> Iterable[Any]:
    """Rows that own their memory, so that keeping one does not keep them all."""
    return column if column.ndim == 1 else map(np.ndarray.copy, column)


def assemble(layout: Layout, captured: Sequence[Sequence[Any]]) -> Nest:
    """Stack the cells of rows that were captured with one layout. The arrays are read-only."""
    count = len(captured)
    arrays = []
    for index, (shape, dtype) in enumerate(leaves_of(layout)):
        cells = [row[index] for row in captured]
        if dtype == TEXT:
            texts = text_array([text for cell in cells for text in cell])
            arrays.append(texts.reshape(count, *shape))
        else:
            arrays.append(np.ndarray((count, *shape), dtype, b"".join(cells)))
    return rebuild(layout, iter(arrays))


def stack(rows: Sequence[Nest]) -> Nest:
    """Stack rows along a new leading axis, or return them as a list if their layouts differ."""
    captured: list[list[Any]] = [[] for _ in rows]
    layouts = {capture(row, cells) for row, cells in zip(rows, captured, strict=True)}
    layout = functools.reduce(shared_layout, layouts) if layouts else None
    if layout is None and layouts != {None}:
        return list(rows)
    return map_leaves(np.ndarray.copy, assemble(layout, captured))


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
        return tuple, tuple([capture_columns(item, columns, count, depth - 1) for item in nest])
    if type(nest) is dict and depth:
        children = [capture_columns(item, columns, count, depth - 1) for item in nest.values()]
        return dict, tuple(children), plain_keys(*nest)
    nest = plain(nest)
    if type(nest) is np.ndarray and nest.ndim and count in (None, len(nest)):
        columns.append(nest)
        return nest.shape[1:], nest.dtype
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
        return batch.shape[1:], batch.dtype
    if kind is dict:
        return dict, tuple(map(layout_of, batch.values())), plain_keys(*batch)
    return None if batch is None else (kind, tuple(map(layout_of, batch)))


def cut(batch: Nest, start: int, stop: int) -> Nest:
    return map_leaves(lambda array: array[start:stop], batch)
