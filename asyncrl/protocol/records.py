"""What a server keeps of one request, from its arrival until the client has the reply."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from asyncrl.errors import RequestError
from asyncrl.nests.codec import Frames
from asyncrl.nests.plans import Chunk
from asyncrl.protocol.credit import Lane
from asyncrl.protocol.frames import Part
from asyncrl.protocol.limits import Limits
from asyncrl.protocol.routes import Route


class Requester(Protocol):
    """The session that a request came from."""

    limits: Limits
    is_behind: bool
    unfinished_bytes: int

    def enforce_cap(self) -> None: ...

    def start(self, run: Callable[[Any], None], record: "Record") -> None: ...

    def answer(self, call: "Call", parts: list[Part]) -> None: ...

    def __hash__(self) -> int: ...

    def fail(self, record: "Record", error: BaseException) -> None: ...


class Record:
    """One request. It is kept so that a request that is sent again is not run again."""

    over = False
    """It has its reply, or no one waits for one."""
    stop: Callable[[Any], object] | None = None
    """While it is at work: takes the record, and ends that work."""
    reply: Frames | None = None
    reply_bytes = 0
    sent_on: int | None = None
    """The session's `attempt` when the reply was last sent."""

    def __init__(self, session: Requester, number: int, lane: Lane, size: int) -> None:
        self.session = session
        self.id = number
        self.lane = lane
        self.size = size
        """In bytes, as credit counts them."""


class Call(Record):
    """The rows of one message, on their way through one batch or several."""

    route: Route
    rows: int
    chunks: list[Chunk]
    flags: int
    floor: int
    """The newest version that the client has seen. A replica catches up with it first."""
    pin: int | None
    parts: list[Part] | None = None
    """The reply, unless the call was refused as a whole."""

    # The key's batcher fills these in.
    bucket: tuple[Hashable, Any]
    """What its rows are like, and its version. Only rows of one bucket can share a batch."""
    arrived: float
    due: bool = False
    """`min_batch` must not hold it back."""
    taken = 0
    """How many of its rows have left the backlog."""
    version: Any = None
    """The version that it holds, if it must run on one."""
    answered: dict[int, Part] | None = None
    """By their first row, while it has some parts and not all."""
    answered_rows = 0
    answered_bytes = 0
    withdrawn: frozenset[int] = frozenset()
    """Rows whose callers have left."""

    def add_part(self, start: int, part: Part) -> list[Part]:
        """Keep the part that begins at row `start`. Returns the answer, or none of it yet.

        An answer that grows too large before its last part fails as a whole.
        """
        self.answered = self.answered or {}
        self.answered[start] = part
        self.answered_rows += part.rows
        self.answered_bytes += len(part.payload)
        self.session.unfinished_bytes += len(part.payload)
        if self.answered_rows == self.rows:
            return [self.answered[first] for first in sorted(self.answered)]
        limit = self.session.limits.message_bytes
        if self.answered_bytes <= limit:
            self.session.enforce_cap()
            return []
        error = RequestError(
            f"the answer to {self.rows:,} rows of {self.route.key!r} is over the limit "
            f"message_bytes ({limit:,}) after {self.answered_rows:,} of them; send fewer at once"
        )
        return [Part.failed(self.rows, part.version, error)]

    def drop_parts(self) -> None:
        self.session.unfinished_bytes -= self.answered_bytes
        self.answered = None
        self.answered_bytes = 0

    def cut(self, start: int, stop: int) -> list[Chunk]:
        """The chunks of these rows."""
        width = self.route.plan.width
        start = start * width
        stop = stop * width
        found = []
        for chunk in self.chunks:
            if start < len(chunk) and stop > 0:
                found.append(chunk[max(start, 0) : stop])
            start = start - len(chunk)
            stop = stop - len(chunk)
        return found
