"""Items that may differ, one by one: packing them, stacking them, and what they take in memory."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncrl.errors import RequestError
from asyncrl.nests.codec import pack
from asyncrl.nests.layouts import with_any_numbers
from asyncrl.nests.nest import Array, Nest, map_leaves
from asyncrl.nests.rows import UnlikeRows, assemble, capture, cut, stack, unstack
from asyncrl.replay.columns import BLOCK_BYTES, blank, exactly_as, in_order_of, row_bytes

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
    try:
        return _stack_in_any_order(rows)
    except (UnlikeRows, RequestError):  # The second is for an integer that no array holds.
        return list(rows)


def stack_windows(steps: list[Nest], present: Array) -> Nest:
    """Stack the steps as `present`, which is (windows, steps), or list the windows.

    To list them it empties `steps`, so that their memory is freed as it goes.
    """
    with contextlib.suppress(UnlikeRows, RequestError):
        stacked = _stack_in_any_order(steps)
        blank(stacked, ~present.ravel())
        return map_leaves(lambda leaf: leaf.reshape(*present.shape, *leaf.shape[1:]), stacked)
    windows = []
    for own in present[::-1]:
        windows.append(_stack_window(steps[-len(own) :], own))
        del steps[-len(own) :]
    return stack_alike(windows[::-1])


def _stack_window(steps: Sequence[Nest], present: Array) -> Nest:
    """Stack the steps of one episode, with zeros for those that are not present."""
    try:
        stacked = _stack_in_any_order(steps)
    except (UnlikeRows, RequestError):
        raise RequestError(
            "a window's steps cannot be stacked; they need the same shapes and dtypes, and "
            "integers that fit int64"
        ) from None
    blank(stacked, ~present)
    return stacked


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


def _stack_in_any_order(rows: Sequence[Nest]) -> Nest:
    """It stops at the first row that is unlike the others, as most rows of a ragged replay are."""
    layout = capture(rows[0], [], lend=0)
    alike = []
    captured: list[list[Any]] = []
    has_other_numbers = False
    for row in rows:
        cells: list[Any] = []
        if capture(row, cells, lend=0) != layout:
            row = in_order_of(layout, row)
            cells = []
            if (own := capture(row, cells, lend=0)) != layout:
                if with_any_numbers(own) != with_any_numbers(layout):
                    raise UnlikeRows
                has_other_numbers = True
        alike.append(row)
        captured.append(cells)
    if has_other_numbers:
        return map_leaves(_joined, *(stack([row]) for row in alike))
    return assemble(layout, captured)


def _joined(*parts: Array) -> Array:
    dtype = np.result_type(*{part.dtype for part in parts})
    return np.concatenate([exactly_as(part, dtype) for part in parts])
