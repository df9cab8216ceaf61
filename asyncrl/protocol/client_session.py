"""The client's side of a session, as a state machine without sockets or clocks.

It is told what happens (`open`, `linked`, `receive`, `tick`), and acts through a `Link`.

    state      event                                  next state
    ---------  -------------------------------------  ----------
    ENDED      open                                   DIALLING
    DIALLING   the socket connects: say hello         GREETING
    GREETING   welcome: send what has no reply        OPEN
    GREETING   the server refuses us                  ENDED
    any        the link breaks or falls silent        DIALLING
    OPEN       leave                                  LEAVING
    LEAVING    the server says goodbye, or the link   ENDED
               breaks

A request keeps its id across connections, and the server runs each id once. If a welcome says that
the session is a new one, writes that were sent may or may not have applied, so they fail; all else
is sent afresh.
"""

import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Protocol

from asyncrl.errors import ConfigError, Disconnected, Error, RequestError, SessionLost, from_failure
from asyncrl.nests.codec import Frame, Frames, decode, encode, frame_bytes
from asyncrl.nests.nest import Nest
from asyncrl.nests.plans import read_plan
from asyncrl.protocol.credit import Credit, Lane
from asyncrl.protocol.frames import ANSWER, answered_id, read_answer
from asyncrl.protocol.handshake import Catalog, Hello, Welcome, read_catalog, read_welcome
from asyncrl.protocol.limits import Limits
from asyncrl.protocol.messages import (
    PROTOCOL_VERSION,
    WRITES,
    Channel,
    Header,
    Notice,
    Op,
    check_size,
)
from asyncrl.protocol.outbox import Outbox
from asyncrl.protocol.pending import Pending, PendingRows
from asyncrl.protocol.routes import Slots, Table
from asyncrl.protocol.stream import Dropped, Stream, no_memory

_SETTLING = (Op.CANCEL, Op.CONFIRM)
_LAGGING_SECONDS = 2.0  # of silence, after which a replica's calls go elsewhere
_REPLY_DEPTH = 400
_ANSWER = bytes([ANSWER])


class State(enum.Enum):
    DIALLING = enum.auto()
    GREETING = enum.auto()
    OPEN = enum.auto()
    LEAVING = enum.auto()
    ENDED = enum.auto()


_OPEN = State.OPEN  # Reading a member of an enum is slow enough to show in the benchmarks.


class Link(Protocol):
    def dial(self) -> Callable[[Frames], object]:
        """Start a fresh connection, and return what sends on it. Later, call `linked`."""

    def hang_up(self) -> None:
        """Close the connection. Nothing more comes from it."""

    def defer(self, function: Callable[[], None]) -> object:
        """Run it once the work at hand has had the chance to send more."""

    def changed(self) -> None:
        """The state, the `Terms` or `responsive` have changed."""

    def settled(self) -> None:
        """`unsettled` may have come down to zero."""


@dataclasses.dataclass
class Terms:
    """What the server has said of itself and of the session."""

    epoch: str | None = None
    generation: int = 0
    """Counts the sessions that the server has started for this channel."""
    session_timeout: float = 0.0
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    catalog: Catalog = dataclasses.field(default_factory=dict)
    broadcast: str = ""
    door: str | None = None
    """Where a client on the same machine may hand over memory to share."""
    shared: bool = False
    """The server can see that memory."""
    identity: str = ""


class ClientSession:
    """`server` names it in errors. It may be unreachable for `timeout` before requests fail."""

    def __init__(self, link: Link, client: str, channel: Channel, server: str, timeout: float):
        self.client = client
        self.channel = channel
        self.server_may_return = True
        """Whether a server that has shut down may start again at the same address."""
        self.only_identity: str | None = None
        """If it is set, a server with any other ends the session before it is sent a request."""
        self.state = State.ENDED
        self.terms = Terms()
        self.responsive = False
        """It is open, and the server has spoken lately."""
        self.lost: Error | None = Disconnected("the client is not open; use `async with`")
        """Once it has ended, why no request can succeed."""
        self.unreachable_cause = ""
        """Why the server cannot be reached, if that is known."""
        self.sent: dict[int, Pending] = {}
        """In the order of sending."""
        self.unsettled = 0
        """Cancels and confirms that have no reply yet."""
        self.credit = Credit(self.terms.limits.credit_bytes)
        self._link = link
        self._server = server
        self._timeout = timeout
        self._outbox = Outbox(self._take_credit)
        self._numbers = itertools.count(1)
        self._attempts = itertools.count(1)
        self._now = 0.0
        self._heard = 0.0
        """When the server last sent anything."""
        self._dialled = 0.0
        """When the current connection was started."""
        self._received: list[int] = []
        """Replies that the server has not been told of."""
        self._received_bytes = 0
        self._smallest_limit = 0
        """In bytes. A request of this size or less needs no check of its size."""
        self._left_out_of_hello: list[Pending] = []
        """Cancelled requests that the last hello has left out."""

    # What the client's own code does

    def submit(self, pending: Pending) -> None:
        if self.lost:
            _finish(pending, type(self.lost)(*self.lost.args))
            return
        pending.id = next(self._numbers)
        pending.since = self._now
        is_next = self.state is _OPEN and not self._outbox.held
        if is_next and self._take_credit(pending):
            self._send(pending)
        else:
            self._outbox.add(pending)
            self._release(pending.lane)

    def cancel(self, pending: Pending) -> None:
        """Stop the request if it still can be, and give up whatever it holds on the server."""
        pending.done = None
        if pending.sent:
            self.settle(Op.CANCEL, pending)
        else:
            self._outbox.discard(pending)
            self._release(pending.lane)

    def settle(self, op: Op, pending: Pending) -> None:
        """Send a cancel or a confirm of the request."""
        if not self.lost:
            self.unsettled += 1
        self.submit(Pending(op, "", encode(pending.id), None))

    def fail_all(self, error: Error) -> None:
        """Fail every request that waits. Only leases are cancelled, since the session will end."""
        for pending in self._all_pending():
            if done := pending.done:
                pending.done = None
                self._outbox.discard(pending)
                if pending.sent and pending.lane[0] == Op.JOBS_LEASE:
                    self.settle(Op.CANCEL, pending)  # Or its task would lose an attempt.
                done(None, type(error)(*error.args))

    def leave(self) -> None:
        """End all the sessions of this client."""
        self.state = State.LEAVING
        self._notify(Op.LEAVE)

    def end(self, error: Error) -> None:
        if not self.lost:
            self.lost = error
            self.state = State.ENDED
            self.responsive = False
            self._link.hang_up()
            self._link.changed()
            self.fail_all(error)
            self._forget_all()

    def check_identity(self) -> None:
        found, wanted = self.terms.identity, self.only_identity
        if wanted is not None and found != wanted:
            self.end(
                ConfigError(
                    f"the server at {self._server} is now {found!r}, not {wanted!r}; "
                    "start this program again to join the new one"
                )
            )

    # What happens to it

    def open(self) -> None:
        self.lost = None
        self._dial()

    def redial(self) -> None:
        """On a fresh socket, since the old one may be half open or hold half a message."""
        if self.state is State.LEAVING:
            self.end(Disconnected("the client was closed"))
        elif not self.lost:
            self._link.hang_up()
            self._dial()
            self._link.changed()

    def linked(self) -> None:
        """The socket has connected, so say hello."""
        # The server drops what is not listed, so a cancelled request need not be sent again.
        self._left_out_of_hello = [p for p in self.sent.values() if not _is_wanted(p)]
        waiting = [number for number, pending in self.sent.items() if _is_wanted(pending)]
        hello = Hello(
            protocol=PROTOCOL_VERSION,
            channel=self.channel,
            waiting=waiting,
            attempt=next(self._attempts),
        )
        self.state = State.GREETING
        self._received = []
        self._notify(Notice.HELLO, hello.as_nest())

    def receive(self, frames: Frames) -> None:
        self._heard = self._now
        stream = self._stream
        try:
            for message in (frames,) if frames[0][:1] == _ANSWER else stream.receive(frames):
                if stream is not self._stream or self.lost:
                    return
                first = message[0]
                if first[:1] == _ANSWER:
                    number, parts = read_answer(first, self._layouts)
                    self._on_reply(number, len(first), parts, None)
                else:
                    self._on_message(first, message[1:])
        except Dropped as dropped:
            self._on_no_memory(dropped.head, dropped.size)
        except MemoryError:  # The rest of a bundle may be lost with it.
            self.redial()
        except RequestError as error:
            self.end(Disconnected(f"{self._server} is not an asyncrl server: {error}"))
        if not self.responsive and self.state is State.OPEN:
            self._set_responsive(True)

    def tick(self, now: float) -> None:
        """`now` counts only the seconds in which the driver was listening."""
        self._now = now
        is_open = self.state is State.OPEN
        if is_open and self.channel != Channel.CALLS and not (self.sent or self._received):
            self._heard = now  # One channel is enough to watch a server that we ask nothing of.
            return
        silence = now - self._heard
        if now - max(self._heard, self._dialled) > self._timeout / 2:
            self.redial()
        elif is_open:
            self._notify(Notice.PING)
        if self.responsive and silence > _LAGGING_SECONDS:
            self._set_responsive(False)
        if silence > self._timeout:
            cause = self.unreachable_cause or "is a server running there?"
            text = f"no answer from {self._server} for {self._timeout:g} s: {cause}"
            for pending in self._all_pending():
                overdue = now - pending.since > self._timeout or pending.since <= self._heard
                if overdue and (done := pending.done):
                    self.cancel(pending)
                    done(None, Disconnected(text))

    # Sending

    def _take_credit(self, pending: Pending) -> bool:
        return self.credit.take(pending.lane, pending.size, self._min_batch)

    def _min_batch(self, name: str) -> int:
        entry = self.terms.catalog.get(name)
        return entry.min_batch if entry else 1

    def _release(self, lane: Lane) -> None:
        """Send what the outbox can let go, now that this lane has changed."""
        if self.state is State.OPEN:
            for pending in self._outbox.release(lane):
                self._send(pending)

    def _send(self, pending: Pending) -> None:
        """Send a request for the first time. It must have taken its credit."""
        if pending.size > self._smallest_limit:
            try:
                check_size(pending.lane[0], pending.size, self.terms.limits)
            except RequestError as error:
                self.credit.give_back(pending.lane, pending.size)
                _finish(pending, error)
                return
        pending.sent = True
        self.sent[pending.id] = pending
        self._transmit(pending)

    def _transmit(self, pending: Pending) -> None:
        """Put the request on the connection, with the ids of the replies that have arrived."""
        received = self._received
        self._received = []
        if not isinstance(pending, PendingRows):
            op, name = pending.lane
            header = Header(op, pending.id, name, received).pack()
            self._stream.send([header, *pending.body], urgent=False)
            return
        try:
            frame = pending.pack(self._routes, received, self.terms.shared)
        except MemoryError:
            self._routes.clear()  # The frame may have had a definition.
            self._received = received
            self._link.defer(functools.partial(self._fail_unsent, pending))
            return
        self._stream.send_frame(frame)

    def _fail_unsent(self, pending: Pending) -> None:
        refusal = no_memory("this client", f"a call of {pending.size:,} bytes")
        self._on_reply(pending.id, 0, None, refusal)

    def _notify(self, kind: str, body: Nest = None) -> None:
        """Send a message that needs no reply, ahead of any large one that is under way."""
        received = self._received
        self._received = []
        self._received_bytes = 0
        if received and self._stream.is_backed_up():
            # If an ack passed its own request on the way, the server would run that again.
            self._stream.send([Header(Notice.PING, 0, "", received).pack(), *encode(None)])
            received = []
        self._stream.send_ahead([Header(kind, 0, self.client, received).pack(), *encode(body)])

    def _dial(self) -> None:
        self.state = State.DIALLING
        self.responsive = False
        self._dialled = self._now
        self._routes = Slots()
        self._layouts = Table(read_plan)
        self._stream = Stream(self._link.dial(), self._link.defer, math.inf)

    # Receiving

    def _on_message(self, head: Frame, frames: Frames) -> None:
        header = Header.unpack(head)
        try:
            body = decode(frames, _REPLY_DEPTH)
        except MemoryError:
            self._on_no_memory(head, frame_bytes(frames))
            return
        match header.kind:
            case Notice.RESULT:
                self._on_reply(header.id, frame_bytes(frames), body, None)
            case Notice.FAILURE:
                self._on_reply(header.id, frame_bytes(frames), None, from_failure(body))
            case Notice.WELCOME:
                self._on_welcome(read_welcome(body))
            case Notice.CATALOG:
                self._on_catalog(read_catalog(body))
            case Notice.SHARED:
                self.terms.shared = True
                self._link.changed()
            case Notice.STRANGER:
                self.redial()
                if body:
                    self.fail_all(SessionLost(f"{self._server} ended the session: {body}"))
            case Notice.CLOSING:
                self.unreachable_cause = body or "it has shut down"
                refused = self.state is State.GREETING and body is not None
                if refused or not self.server_may_return:
                    self.end(Disconnected(f"cannot reach {self._server}: {self.unreachable_cause}"))
                else:
                    self.redial()

    def _on_reply(self, number: int, size: int, result: Any, error: Error | None) -> None:
        self._received.append(number)
        self._received_bytes += size
        if pending := self.sent.pop(number, None):
            self.credit.give_back(pending.lane, pending.size)
            if self._outbox.held:
                self._release(pending.lane)
            done = pending.done
            pending.done = None
            pending.body = []
            if done:
                done(result, error)
            elif pending.lane[0] in _SETTLING:
                self.unsettled -= 1
                if not self.unsettled:
                    self._link.settled()
        # The server keeps replies until it hears of them, and stops when it holds too many.
        if self._received_bytes > self.credit.budget // 2 and self.state is State.OPEN:
            self._notify(Notice.PING)

    def _on_no_memory(self, head: Frame, size: int) -> None:
        """Fail the request of a reply that does not fit, and free whatever it holds."""
        number = answered_id(head) if head[:1] == _ANSWER else Header.unpack(head).id
        self.redial()  # An answer may have had definitions that later ones rely on.
        if (pending := self.sent.get(number)) and (done := pending.done):
            self.cancel(pending)
            done(None, no_memory("this client", f"a reply of {size:,} bytes"))

    def _on_welcome(self, welcome: Welcome) -> None:
        terms = self.terms
        terms.identity = welcome.identity
        self.check_identity()
        if self.lost:
            return
        for pending in self._left_out_of_hello:
            del self.sent[pending.id]
            self.credit.give_back(pending.lane, pending.size)
        self._left_out_of_hello = []
        failed = []
        if not welcome.resumed:
            terms.generation += 1
            cause = "ended the session" if terms.epoch == welcome.epoch else "restarted"
            failed = self._start_afresh(cause)
        terms.epoch = welcome.epoch
        terms.session_timeout = welcome.session_timeout
        terms.limits = welcome.limits
        terms.broadcast = welcome.broadcast
        terms.door = welcome.door
        terms.shared = welcome.shared
        self.credit.budget = terms.limits.credit_bytes
        self._smallest_limit = min(terms.limits.message_bytes, terms.limits.weights_bytes)
        self.state = State.OPEN
        self.responsive = True
        self.unreachable_cause = ""
        self._notify(Notice.PING)  # So that the server knows that the welcome has come.
        for pending in list(self.sent.values()):
            self._transmit(pending)
        self._on_catalog(welcome.catalog)
        self._link.settled()
        for pending, error in failed:
            _finish(pending, error)

    def _start_afresh(self, cause: str) -> list[tuple[Pending, Error]]:
        """Line the requests up for a new session, and return those that depended on the old."""
        failed: list[tuple[Pending, Error]] = []
        everything = self._all_pending()
        self._forget_all()
        for pending in everything:
            op, name = pending.lane
            doubtful = pending.sent and op in WRITES
            pending.sent = False
            if doubtful or (pending.tied and self.terms.epoch):
                outcome = "may or may not have applied" if doubtful else "lost its hold"
                text = f"{self._server} {cause}, so {op} on {name!r} {outcome}"
                failed.append((pending, SessionLost(text)))
            elif pending.done:
                self._outbox.add(pending)
        return failed

    def _on_catalog(self, catalog: Catalog) -> None:
        self.terms.catalog = catalog
        for lane in self._outbox.lanes():
            self._release(lane)
        self._link.changed()

    def _set_responsive(self, responsive: bool) -> None:
        self.responsive = responsive
        self._link.changed()

    def _all_pending(self) -> list[Pending]:
        return sorted([*self.sent.values(), *self._outbox.held.values()], key=lambda one: one.id)

    def _forget_all(self) -> None:
        self.sent = {}
        self.unsettled = 0
        self._left_out_of_hello = []
        self.credit.used.clear()
        self._outbox = Outbox(self._take_credit)


def _is_wanted(pending: Pending) -> bool:
    return pending.done is not None or pending.lane[0] in _SETTLING


def _finish(pending: Pending, error: Error) -> None:
    done = pending.done
    pending.done = None
    if done:
        done(None, error)
