"""What a server remembers of one session, across the connections that carry it.

A request runs once, however often it is sent. Its record stays until the client says that it has
the reply, and until then takes credit. What a request *holds* (a pin, a lease, items or room of a
queue) stays until it is confirmed or cancelled, or the session ends.

Credit does not bound replies, which can be far larger than their requests. One rule covers a client
that reads them too slowly. Over a budget of unread replies the session is *behind*, and its
requests wait until the client has read. Work that has already started goes on, and if its replies
pass a hard cap, the session ends.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar, overload

from asyncrl.errors import Error, RequestError, raised_by, to_failure
from asyncrl.nests.codec import Frames, frame_bytes
from asyncrl.nests.nest import Nest
from asyncrl.nests.plans import Chunk
from asyncrl.protocol import bodies
from asyncrl.protocol.credit import Credit, Lane
from asyncrl.protocol.frames import Part, TicketNumbers, answer_chunks
from asyncrl.protocol.limits import Limits
from asyncrl.protocol.messages import Notice, Op, encode_notice
from asyncrl.protocol.routes import Route, Slots, Table
from asyncrl.protocol.stream import PIECE_BYTES, Stream, no_memory

T = TypeVar("T")

_UNREAD_BUDGETS = 4  # times the credit: the bytes of unread replies at which a session is behind


class Record:
    """One request. It is kept so that a request that is sent again is not run again."""

    over = False
    """Whether the request has its reply, or no one waits for one."""
    stop: Callable[[Any], object] | None = None
    """While the request is running: a function that takes the record, and stops the work."""
    reply: Frames | None = None
    reply_bytes = 0
    sent_on: int | None = None
    """The session's `attempt` when the reply was last sent."""

    def __init__(self, session: "Session", number: int, lane: Lane, size: int) -> None:
        self.session = session
        self.id = number
        self.lane = lane
        self.size = size
        """The request's bytes, as credit counts them."""


class CallMessage(Record):
    """The rows of one message, on their way through one batch or several."""

    route: Route
    rows: int
    chunks: list[Chunk]
    flags: int
    floor: int
    """The newest version that the client has seen. A replica catches up with it first."""
    pin: int | None
    tickets: TicketNumbers | None = None
    parts: list[Part] | None = None
    """The reply, unless the call was refused as a whole."""

    # The key's batcher fills these in.
    bucket: tuple[Hashable, Any]
    """The rows' kind, and their version. Only rows of one bucket can share a batch."""
    arrived: float
    due: bool = False
    """Whether it must run without waiting for `min_batch`."""
    taken = 0
    """How many of its rows have left the backlog."""
    version: Any = None
    """The version that its rows must run on, if any. The message has a hold on it."""
    answered: dict[int, Part] | None = None
    """The parts of an unfinished answer, by their first row."""
    answered_rows = 0
    answered_bytes = 0
    withdrawn: frozenset[int] = frozenset()
    """Rows whose callers have left."""

    def add_part(self, start: int, part: Part) -> list[Part]:
        """Keep the part that begins at row `start`. Returns all the parts once they are there.

        Until then it returns an empty list. An answer that grows too large fails as a whole.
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


@dataclass(eq=False, slots=True)
class Peer:
    """One connection of a session."""

    link: Any
    session: "Session"
    stream: Stream
    routes: Table[Route]
    layouts: Slots
    repeated_bytes: int = 0
    """The bytes of the replies that this connection has been sent more than once."""


class Session:
    """One channel of one client. `evict(cause)` ends all the client's sessions with that error."""

    def __init__(
        self, client: str, channel: str, limits: Limits, evict: Callable[[str], object]
    ) -> None:
        self.client = client
        self.channel = channel
        self.limits = limits
        self.peer: Peer | None = None
        self.heard = 0.0
        self.attempt = 0
        """Counts the client's connections, so that a late hello from an old one is ignored."""
        self.known = False
        """Whether the client has sent anything after a welcome, and so knows of this session."""
        self.ended = False
        self.commits = False
        """Whether the client has ever committed.

        If so, checkpoints take only committed versions.
        """
        self.memory: memoryview | None = None
        """The client's shared memory, for large rows."""
        self.credit = Credit(limits.credit_bytes)
        self.records: dict[int, Record] = {}
        self.is_behind = False
        """Whether its unread replies are over their budget."""
        self.unfinished_bytes = 0
        """The bytes of the answers that still lack some parts."""
        self.evict = evict
        self.at_end: list[Callable[[], None]] = []
        """Functions that free what the session has besides its requests' holds."""
        self._unread_bytes = 0
        """The bytes of the replies that the client has not acknowledged."""
        self._unread_budget = _UNREAD_BUDGETS * limits.credit_bytes
        self._postponed: OrderedDict[Record, Callable[[Any], None]] = OrderedDict()
        self._holds: dict[int, Callable[[bool], object]] = {}

    def start(self, run: Callable[[Any], None], record: Record) -> None:
        """Run the request, or postpone it while the session is behind."""
        if self.is_behind:
            self._postponed[record] = run
            return
        try:
            run(record)
        except Exception as error:
            if not record.over:
                self.fail(record, error)

    def must_finish_an_answer(self) -> bool:
        """Whether its unfinished answers are over the budget, so that no more should be begun."""
        return self.unfinished_bytes > self._unread_budget

    def _enforce_cap(self) -> None:
        """End the session if the client has left far more than its budget unread."""
        cap = self._unread_budget + self.limits.message_bytes
        unread = self._unread_bytes
        if unread <= cap:
            return
        # Weights may be larger than the cap. Credit bounds those replies by their number.
        unread -= sum(one.reply_bytes for one in self.records.values() if one.lane[0] == Op.WEIGHTS)
        if unread > cap:
            self.evict(
                f"this client has left {unread:,} bytes of replies unread; ask for less at once, "
                f"or raise the limit message_bytes ({self.limits.message_bytes:,})"
            )

    def guard(self, function: Callable[..., object], *args: Any) -> None:
        """Call a function that sends, and handle its running out of memory."""
        try:
            function(*args)
        except MemoryError:
            self.on_no_memory()

    def on_no_memory(self) -> None:
        """Fail all requests. Memory ran out mid-message, so any of them may have been lost."""
        self.evict(no_memory("the server", "a message"))

    def forget(self, numbers: Iterable[int]) -> None:
        """Drop these records. The client has their replies, or no longer waits for them."""
        for number in numbers:
            if record := self.records.pop(number, None):
                self.credit.give_back(record.lane, record.size)
                self._unread_bytes -= record.reply_bytes
                if self._postponed:
                    self._postponed.pop(record, None)
                if not record.over:
                    self._stop(record)
        if self.is_behind and self._unread_bytes <= self._unread_budget:
            self._catch_up()

    def reply(self, record: Record, result: Nest) -> None:
        """Send a request's result, which must not change afterwards."""
        try:
            record.reply = encode_notice(Notice.RESULT, result, record.id)
        except Exception as error:
            self.fail(record, error)
            self._release(record.id)  # The client will never know that it holds anything.
        else:
            self._finish(record, frame_bytes(record.reply))

    def fail(self, record: Record, error: BaseException) -> None:
        if isinstance(error, MemoryError):
            error = RequestError(no_memory("the server", "{} on {!r}".format(*record.lane)))
        elif not isinstance(error, Error):
            error = raised_by("{} on {!r}".format(*record.lane), error)
        record.reply = encode_notice(Notice.FAILURE, to_failure(error), record.id)
        self._finish(record, frame_bytes(record.reply))

    def answer(self, message: CallMessage, parts: list[Part]) -> None:
        size = 0
        for part in parts:
            size += len(part.payload)
        message.parts = parts
        message.chunks = []
        self._finish(message, size)

    def send_again(self, record: Record) -> None:
        """Answer a repeated id. Copies on one connection are limited, to bound their memory."""
        if not (self.peer and record.over):
            return
        if record.sent_on == self.attempt:
            if self.peer.repeated_bytes > self.limits.credit_bytes:
                return
            self.peer.repeated_bytes += record.reply_bytes
        self._send(record, record.reply_bytes)

    def hold(self, number: int, settle: Callable[[bool], object]) -> None:
        """Give a request a hold. `settle(confirmed)` is called once, when the hold ends."""
        self._holds[number] = settle

    def check_unheld(self, number: int) -> None:
        """Refuse an id that has a hold. A second hold would replace the first, and leak it."""
        if number in self._holds:
            raise RequestError(f"the id {number} still names a hold; give each request a new id")

    def confirm(self, number: int) -> None:
        if settle := self._holds.pop(number, None):
            settle(True)

    def cancel(self, number: int) -> None:
        if (record := self.records.get(number)) and not record.over:
            stop = record.stop
            self.fail(record, RequestError("the request was cancelled"))
            if stop:
                stop(record)
        self._release(number)

    def end(self) -> None:
        self.ended = True
        self.memory = None
        self._postponed.clear()
        # Waiting requests stop first, or they would take what the holds give back.
        self.forget(list(self.records))
        for number in list(self._holds):
            self.cancel(number)
        while self.at_end:
            self.at_end.pop()()

    def _release(self, number: int) -> None:
        if settle := self._holds.pop(number, None):
            settle(False)

    def _catch_up(self) -> None:
        """Start the postponed requests in order, for as long as the session is not behind."""
        self.is_behind = False
        while self._postponed and not self.is_behind:
            record, run = self._postponed.popitem(last=False)
            if not record.over:
                self.start(run, record)

    def _stop(self, record: Record) -> None:
        stop = record.stop
        record.stop = None
        record.over = True
        if stop:
            stop(record)

    def _finish(self, record: Record, size: int) -> None:
        record.over = True
        record.stop = None
        if self.is_behind:  # Before this reply counts, so that one large reply ends no session.
            self._enforce_cap()
        self._unread_bytes += size - record.reply_bytes
        record.reply_bytes = size
        if self._unread_bytes > self._unread_budget:
            self.is_behind = True
        self.guard(self._send, record, size)

    def _send(self, record: Record, size: int) -> None:
        """Send the reply. If the connection has gone, the client will ask for it again."""
        if (peer := self.peer) is None:
            return
        record.sent_on = self.attempt
        if record.reply:
            peer.stream.send(record.reply, urgent=False)
            return
        if not (isinstance(record, CallMessage) and record.parts):
            return
        chunks = answer_chunks(record.id, record.parts, peer.layouts)
        if size > PIECE_BYTES:
            peer.stream.send_chunks(chunks)
        else:
            peer.stream.send_frame(b"".join(chunks))


@dataclass(slots=True)
class Request:
    """A decoded request, as a service gets it."""

    session: Session
    id: int
    op: str
    body: Nest
    size: int
    """The bytes of the encoded body."""

    @overload
    def read(self, kind: type[T]) -> T: ...
    @overload
    def read(self, kind: object) -> Any: ...
    def read(self, kind: object) -> Any:
        """The body as a record of `bodies`, or as a plain type. Refuses one that does not fit."""
        return bodies.read(kind, self.body, f"the request {self.op}")

    def hold(self, settle: Callable[[bool], object]) -> None:
        """Give the request a hold. `settle(confirmed)` is called once, when the hold ends.

        A hold ends at a confirm, at a cancel, or with the session.
        """
        self.session.hold(self.id, settle)
