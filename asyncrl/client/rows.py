"""From a call's arguments to the bytes that travel, and from an answer's parts to results."""

from typing import Any, NamedTuple

import numpy as np

from asyncrl.client.sharing import Sharing
from asyncrl.errors import RequestError, from_failure
from asyncrl.nests.codec import decode
from asyncrl.nests.nest import Nest, map_leaves
from asyncrl.nests.plans import (
    LARGE_ROW_BYTES,
    NO_KEYWORDS,
    OneArray,
    Packed,
    Stacked,
    capture_ragged,
    ragged_plan,
    ragged_row,
    stacked_plan,
)
from asyncrl.nests.rows import Layout, as_batch, capture, count_rows, layout_of, stack
from asyncrl.protocol.frames import WHOLE, Part
from asyncrl.protocol.pending import PendingRows, Place
from asyncrl.protocol.routes import Route, route_for

Row = bytes | Place
"""Its bytes, or where they lie in shared memory."""


class CallTarget(NamedTuple):
    """What a handle's calls have in common."""

    key: str
    method: str = "forward"
    options: bytes = b""
    pin: int | None = None
    stamped: bool = False


class RowWriter:
    """Copies the arguments of one handle's calls. Most have the layout of the one before."""

    def __init__(self, target: CallTarget, sharing: Sharing) -> None:
        self._target = target
        self._sharing = sharing
        self._layout: Layout = None
        self._ragged = False
        self._route: Route
        self._lone_array: Layout = None
        """The layout's only leaf, if that is a small array. Most calls are of this kind."""

    def stacked(self, args: Nest, kwargs: Nest, depth: int) -> tuple[Route, Row]:
        """`depth` is the limit `nest_depth`."""
        if (
            len(args) == 1
            and type(array := args[0]) is np.ndarray
            and (array.shape, array.dtype) == self._lone_array
            and not kwargs
        ):
            return self._route, array.tobytes()
        cells: list[Any] = []
        layout = (
            capture(args, cells, depth + 1, LARGE_ROW_BYTES),
            capture(kwargs, cells, depth + 1, LARGE_ROW_BYTES) if kwargs else NO_KEYWORDS,
        )
        if self._ragged or layout != self._layout:
            self._use(layout, ragged=False)
        route = self._route
        plan: Any = route.plan
        if plan.row_bytes >= LARGE_ROW_BYTES and (arena := self._sharing.arena()):
            return route, arena.write(cells, plan.row_bytes) or plan.row(cells)
        return route, plan.row(cells)

    def ragged(self, args: Nest, kwargs: Nest, depth: int) -> tuple[Route, Row]:
        cells: list[Any] = []
        layout = (
            capture_ragged(args, cells, depth + 1),
            capture_ragged(kwargs, cells, depth + 1) if kwargs else NO_KEYWORDS,
        )
        if not self._ragged or layout != self._layout:
            self._use(layout, ragged=True)
        return self._route, ragged_row(cells)

    def whole(self, args: Nest, kwargs: Nest, depth: int) -> PendingRows:
        """The message of a `many`."""
        key, method, options, pin, _ = self._target
        try:
            batch = as_batch((args, kwargs), depth=depth + 2)
            count = count_rows(batch)
        except RequestError as error:
            raise RequestError(f"cannot run many rows on {key!r}: {error}") from None
        plan = stacked_plan(layout_of(batch))
        route, size = route_for(key, method, options, plan), count * plan.row_bytes
        arena = self._sharing.arena() if size >= LARGE_ROW_BYTES else None
        if arena and isinstance(plan, Packed) and (place := arena.reserve(size)):
            plan.write_into(arena.memory[place[1] : place[1] + size], batch, count)
            return PendingRows(route, pin, count, WHOLE, place)
        return PendingRows(route, pin, count, WHOLE, *plan.write(batch, [count]))

    def _use(self, layout: Layout, ragged: bool) -> None:
        plan = (ragged_plan if ragged else stacked_plan)((tuple, layout))
        self._route = route_for(*self._target[:3], plan)
        self._layout, self._ragged = layout, ragged
        is_lone = isinstance(plan, OneArray) and plan.row_bytes < LARGE_ROW_BYTES
        self._lone_array = plan.leaves[0] if is_lone else None


def error_of(part: Part) -> Exception:
    return from_failure(decode([part.payload]))


def whole_output(parts: list[Part]) -> Nest:
    """The result of a `many`. Raises its error."""
    batches: list[Nest] = []
    rows: list[Nest] = []
    for part in parts:
        count, plan, payload = part.rows, part.plan, part.payload
        if plan is None:
            raise error_of(part)
        if isinstance(plan, Stacked):
            batches.append(plan.gather([plan.open(payload, count)], count))
        else:
            rows += plan.read(payload, count)
    if not batches:
        return stack(rows)
    if len(batches) == 1:
        return batches[0]
    return map_leaves(lambda *arrays: np.concatenate(arrays), *batches)
