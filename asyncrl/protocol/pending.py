"""What a client keeps of one request, from the call until its reply."""

from collections.abc import Callable
from typing import Any, Protocol, Self

from asyncrl.errors import Error
from asyncrl.nests.codec import Frames, frame_bytes
from asyncrl.protocol.credit import Lane
from asyncrl.protocol.frames import CALL, CALL_HEADER, NUMBER, PASTS, SHARED
from asyncrl.protocol.routes import Route, Slots

Done = Callable[[Any, Error | None], object]
Place = tuple[Any, int, int]
"""Rows in shared memory: their slab, their offset, and their length.

Holding the slab keeps the bytes reserved. The offset counts from the start of `slab.memory`.
"""


class SentTickets(Protocol):
    """What a request says of pasts. `client.pasts.Tickets` implements it."""

    packed: bytes
    holder: Any

    def on_reply(self, is_refused: bool) -> None: ...


class Pending:
    """One request. `done(result, error)` is called once, unless the request is cancelled."""

    id = 0
    sent = False
    since = 0.0
    """When it was submitted, by the session's clock."""
    tied = False
    """Whether it relies on a pin or a queue's slot, and so must fail if the session ends."""
    tickets: SentTickets | None = None

    def __init__(self, op: str, name: str, body: Frames, done: Done | None) -> None:
        self.lane: Lane = op, name
        self.body = body
        self.size = frame_bytes(body)
        self.done = done

    def fail(self, error: Error) -> None:
        """Give the caller its own copy of the error, unless the caller has left."""
        done = self.done
        self.done = None
        if done:
            done(None, type(error)(*error.args))


class PendingRows(Pending):
    """One message of a model call. Its result is a list of `Part`."""

    floor = 0
    """The newest version that the client has seen. A replica catches up with it first."""
    done: Done | None = None
    pin_generation: int | None = None
    """With several servers: the generation of the session that holds its pin."""

    def __init__(
        self, route: Route, pin: int | None, count: int, flags: int, rows: bytes | Place
    ) -> None:
        self.lane = route.lane
        self.route = route
        self.pin = pin
        self.tied = pin is not None
        self.rows = count
        self.flags = flags
        self.body: list[Any] = [rows]
        self.shared = type(rows) is tuple
        """Whether `body` has each row's `Place`, and not its bytes."""
        self.size = len(route.options) + (rows[2] if type(rows) is tuple else len(rows))

    def copy(self) -> Self:
        """A shallow copy. `copy.copy` is slow enough to show in the cost of a call."""
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(self.__dict__)
        return duplicate

    def pack(self, routes: Slots, acks: list[int], server_shares: bool) -> bytes:
        """The message's frame, for the connection that has these routes."""
        flags = self.flags
        rows = self.body
        if self.shared and server_shares:
            flags = flags | SHARED
            rows = [self._runs()]
        elif self.shared:
            rows = self._unshared()
        if self.tickets:
            flags = flags | PASTS
            rows = [self.tickets.packed, *rows]
        slot, definition = routes[self.route.definition]
        pin = -1 if self.pin is None else self.pin
        header = CALL_HEADER.pack(
            CALL, flags, slot, self.rows, self.id, self.floor, pin, len(acks), len(definition)
        )
        return b"".join([header, *map(NUMBER.pack, acks), definition, *rows])

    def _runs(self) -> bytes:
        """The offset and length of each run of rows that lie side by side."""
        numbers: list[int] = []
        end = -1
        for _, offset, length in self.body:
            if offset == end:
                numbers[-1] += length
            else:
                numbers += offset, length
            end = offset + length
        return b"".join(map(NUMBER.pack, numbers))

    def _unshared(self) -> list[Any]:
        """The rows' bytes, for a server that cannot see the memory."""
        return [slab.memory[offset : offset + length] for slab, offset, length in self.body]
