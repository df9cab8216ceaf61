"""Items that may differ, one by one: packing them, stacking them, and what they take in memory."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncrl.errors import RequestError
from asyncrl.nests.codec import pack
from asyncrl.nests.nest import Array, Nest, leaves
from asyncrl.nests.rows import Layout, capture, cut, leaves_of, rebuild, unstack
from asyncrl.replay.columns import BLOCK_BYTES, blank, in_order_of, row_bytes

_ROWS_AT_ONCE = 256


def pack_rows(batch: Nest, count: int) -> list[bytes]:
    """Each row in the wire's encoding, which is compact and cannot be written to."""
    step = min(_ROWS_AT_ONCE, 1 + BLOCK_BYTES // (row_bytes(batch) or 1))
    packed: list[bytes] = []
    for start in range(0, count, step):
        stop = min(start + step, count)
        packed.extend(map(pack, unstack(cut(batch, start, stop), stop - start)))
    return packed


def stack_alike(rows: Sequence[Nest]) -> Nest:
    """Stack rows whose shapes and dtypes agree, whatever the order of their keys, or list them."""
    stacked = _stacked(rows)
    return list(rows) if stacked is None else stacked[0]


def stack_window(steps: Sequence[Nest], present: Array) -> Nest:
    """Stack the steps of one episode, with zeros for those that are not present."""
    if (stacked := _stacked(steps)) is None:
        raise RequestError(
            "a window's steps cannot be stacked; they need the same shapes and dtypes, and "
            "integers that fit int64"
        )
    blank(stacked[0], ~present)
    return stacked[0]


def decoded_bytes(nest: Nest) -> int:
    """The memory of a decoded nest. An empty array or dict takes as much as a hundred bytes."""
    size = sys.getsizeof(nest)
    kind = type(nest)
    if kind is dict:
        return size + sum(map(decoded_bytes, nest)) + sum(map(decoded_bytes, nest.values()))
    if kind is list or kind is tuple:
        return size + sum(map(decoded_bytes, nest))
    if kind is np.ndarray and nest.dtype.hasobject:
        return size + nest.nbytes + sum(map(decoded_bytes, nest.flat))
    return size


def _stacked(rows: Sequence[Nest]) -> tuple[Nest] | None:
    """In a tuple, since rows that are all None stack to None."""
    try:
        layout = _layout(rows[0])
        alike = []
        for row in rows:
            if _layout(row) != layout:
                row = in_order_of(layout, row)
                if _layout(row) != layout:
                    return None
            alike.append(row)
    except RequestError:  # An integer that no array holds.
        return None
    arrays = [np.empty((len(rows), *shape), dtype) for shape, dtype in leaves_of(layout)]
    for index, row in enumerate(alike):
        given = [leaf for leaf in leaves(row) if leaf is not None]
        for array, leaf in zip(arrays, given, strict=True):
            array[index, ...] = leaf
    return (rebuild(layout, iter(arrays)),)


def _layout(row: Nest) -> Layout:
    cells: list[Any] = []
    return capture(row, cells, lend=0)
