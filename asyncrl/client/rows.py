"""From a call's arguments to the bytes that travel, and from an answer's parts to its result.

The arguments are copied at once, so the caller may change them before it awaits the call. A row
becomes the bytes of its arrays. Their shapes and dtypes, the row's *layout*, travel in the route.
The route is looked up again only when the layout differs from the last call's. A large row goes
into shared memory if there is room.
"""

from typing import Any, NamedTuple

import numpy as np

from asyncrl.client.pasts import Holder
from asyncrl.errors import RequestError, from_failure
from asyncrl.nests.codec import decode
from asyncrl.nests.layouts import NO_KEYWORDS, Container, Layout
from asyncrl.nests.nest import Array, Nest, map_leaves
from asyncrl.nests.plans import (
    LARGE_ROW_BYTES,
    OneArray,
    Packed,
    Stacked,
    capture_ragged,
    ragged_plan,
    ragged_row,
    stacked_plan,
)
from asyncrl.nests.rows import capture, capture_columns, shared_length, stack_or_list
from asyncrl.protocol.client_session import ClientSession, State
from asyncrl.protocol.frames import WHOLE, Part
from asyncrl.protocol.messages import share_label
from asyncrl.protocol.pending import PendingRows, Place
from asyncrl.protocol.routes import Route, route_for
from asyncrl.transport.fd_passing import hand_over
from asyncrl.transport.shared_memory import SharedMemory, open_shared_memory

Row = bytes | Place
"""A row's bytes, or their place in shared memory."""


class Sharing:
    """A client's shared memory. It is made for the first large row, and offered to each session.

    Rows go through the socket until a server has accepted the memory.
    """

    def __init__(self, sessions: list[ClientSession]) -> None:
        self._sessions = sessions
        self._memory: SharedMemory | None = None
        self._offered: dict[ClientSession, int] = {}
        """The generation of each session when it was last offered the memory."""

    def shared_memory(self) -> SharedMemory | None:
        shared = False
        for session in self._sessions:
            terms = session.terms
            shared = shared or terms.shared
            is_new = self._offered.get(session) != terms.generation
            if is_new and terms.door and session.state is State.OPEN:
                self._offered[session] = terms.generation
                self._memory = self._memory or open_shared_memory()
                if self._memory:
                    label = share_label(session.client, session.channel)
                    hand_over(terms.door, label, self._memory.descriptor)
        return self._memory if shared else None

    def close(self) -> None:
        self._sessions = []
        self._memory = None


class CallTarget(NamedTuple):
    """What a handle's calls have in common."""

    key: str
    method: str = "forward"
    options: bytes = b""
    pin: int | None = None
    stamped: bool = False
    holder: Holder | None = None
    """Where the rows' pasts are, if they have any."""


class RowWriter:
    """Copies the arguments of one handle's calls. It is quickest when their layout repeats."""

    def __init__(self, target: CallTarget, sharing: Sharing) -> None:
        self._target = target
        self._sharing = sharing
        self._layout: tuple[Layout, Layout] = None, None
        """The layouts of the last call's positional arguments and of its keyword arguments."""
        self._ragged = False
        self._route: Route
        self._lone_array: tuple[Any, Any] | None = None
        """The shape and dtype of the layout's array, if it has only one, as most calls do."""
        self._is_small = False
        """Whether that one array is too small for shared memory."""

    def stacked(self, args: Nest, kwargs: Nest, depth: int) -> tuple[Route, Row]:
        """Write a row that will be stacked with others. `depth` is the limit `nest_depth`."""
        if (
            len(args) == 1
            and type(array := args[0]) is np.ndarray
            and (array.shape, array.dtype) == self._lone_array
            and not kwargs
        ):
            if self._is_small:
                return self._route, array.tobytes()
            cells: list[Any] = []
            capture(array, cells, depth, LARGE_ROW_BYTES)
        else:
            cells = []
            layout = (
                capture(args, cells, depth + 1, LARGE_ROW_BYTES),
                capture(kwargs, cells, depth + 1, LARGE_ROW_BYTES) if kwargs else NO_KEYWORDS,
            )
            if self._ragged or layout != self._layout:
                self._use(layout, ragged=False)
        route = self._route
        plan: Any = route.plan
        if plan.row_bytes >= LARGE_ROW_BYTES and (shared_memory := self._sharing.shared_memory()):
            return route, shared_memory.write(cells, plan.row_bytes) or plan.row(cells)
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
        """Write all the rows of a `many`, as one message."""
        target = self._target
        columns: list[Array] = []
        try:
            layout = (
                capture_columns(args, columns, None, depth + 1),
                capture_columns(kwargs, columns, None, depth + 1) if kwargs else NO_KEYWORDS,
            )
            count = shared_length(columns)
        except RequestError as error:
            raise RequestError(f"cannot run many rows on {target.key!r}: {error}") from None
        if self._ragged or layout != self._layout:
            self._use(layout, ragged=False)
        route = self._route
        plan: Any = route.plan
        size = count * plan.row_bytes
        shared_memory = self._sharing.shared_memory() if size >= LARGE_ROW_BYTES else None
        if shared_memory and isinstance(plan, Packed) and (place := shared_memory.reserve(size)):
            _, offset, _ = place
            plan.write_into(shared_memory.memory[offset : offset + size], columns, count)
            return PendingRows(route, target.pin, count, WHOLE, place)
        (payload,) = plan.write_columns(columns, [count])
        return PendingRows(route, target.pin, count, WHOLE, payload)

    def _use(self, layout: tuple[Layout, Layout], ragged: bool) -> None:
        plan = (ragged_plan if ragged else stacked_plan)(Container(tuple, layout))
        target = self._target
        route = route_for(target.key, target.method, target.options, plan)
        leaf = plan.leaves[0] if isinstance(plan, OneArray) else None
        # There is no call below, so Ctrl-C cannot leave some of these changed and others not.
        self._route = route
        self._layout = layout
        self._ragged = ragged
        self._lone_array = leaf and (leaf.shape, leaf.dtype)
        self._is_small = leaf is not None and plan.row_bytes < LARGE_ROW_BYTES


def error_of(part: Part) -> Exception:
    return from_failure(decode([part.payload]))


def whole_output(parts: list[Part]) -> Nest:
    """The result of a `many`. Raises its error."""
    batches: list[Nest] = []
    rows: list[Nest] = []
    for part in parts:
        count = part.rows
        plan = part.plan
        payload = part.payload
        if plan is None:
            raise error_of(part)
        if isinstance(plan, Stacked):
            batches.append(plan.gather([plan.open(payload, count)], count))
        else:
            rows.extend(plan.read(payload, count))  # It may be an array, which += would add.
    if not batches:
        return stack_or_list(rows)
    if len(batches) == 1:
        return batches[0]
    return map_leaves(lambda *arrays: np.concatenate(arrays), *batches)
