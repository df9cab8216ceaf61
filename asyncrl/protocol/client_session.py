"""The client's side of a session, as a state machine without sockets or clocks.

It makes the connection and repairs it, for the `OpenRequests` that travel on it. It is told what
happens (`open`, `linked`, `receive`, `tick`), and acts through a `Link`.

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

import enum
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Protocol

from asyncrl.errors import ConfigError, Disconnected, Error, RequestError, SessionLost, from_failure
from asyncrl.nests.codec import Frame, Frames, decode, frame_bytes
from asyncrl.nests.plans import read_plan
from asyncrl.protocol.frames import ANSWER, answered_id, read_answer
from asyncrl.protocol.handshake import Catalog, Hello, Terms, Welcome, read_catalog, read_welcome
from asyncrl.protocol.messages import PROTOCOL_VERSION, Channel, Header, Notice, Op
from asyncrl.protocol.open_requests import OpenRequests
from asyncrl.protocol.pending import Pending
from asyncrl.protocol.routes import Table
from asyncrl.protocol.stream import Dropped, Stream, no_memory

_LAGGING_SECONDS = 2.0  # of silence, after which a replica's calls go elsewhere
_REPLY_DEPTH = 400
_ANSWER = bytes([ANSWER])


class State(enum.Enum):
    DIALLING = enum.auto()
    GREETING = enum.auto()
    OPEN = enum.auto()
    LEAVING = enum.auto()
    ENDED = enum.auto()


class Link(Protocol):
    """A session's socket.

    `client.connection` has the usual kind, and `client.direct` a blocking one.
    """

    def dial(self) -> Callable[[Frames], object]:
        """Start a new connection, and return its send function. Call `linked` once it is up."""

    def hang_up(self) -> None:
        """Close the connection. Nothing more comes from it."""

    def defer(self, function: Callable[[], None]) -> object:
        """Call `function` later, once the caller has had the chance to send more messages."""

    def changed(self) -> None:
        """Called when the state, the `Terms` or `responsive` have changed."""

    def settled(self) -> None:
        """Called when `requests.unsettled` may have reached zero."""


class ClientSession:
    """`server` is the name for errors. Requests fail once it is unreachable for `timeout`."""

    def __init__(self, link: Link, client: str, channel: Channel, server: str, timeout: float):
        self.client = client
        self.channel = channel
        self.server_may_return = True
        """Whether a server that has shut down may start again at the same address."""
        self.only_identity: str | None = None
        """If set, a server with another identity ends the session before it gets any request."""
        self.state = State.ENDED
        self.terms = Terms()
        self.responsive = False
        """Whether the session is open, and the server has sent something lately."""
        self.unreachable_cause = ""
        """Why the server cannot be reached, if that is known."""
        self.requests = OpenRequests(self)
        self._link = link
        self._server = server
        self._timeout = timeout
        self._attempts = itertools.count(1)
        self._heard = 0.0
        """When the server last sent anything."""
        self._dialled = 0.0
        """When the current connection was started."""
        self._left_out_of_hello: list[Pending] = []

    @property
    def lost(self) -> Error | None:
        """The error that ended the session, or None while it can still be used."""
        return self.requests.lost

    # Receiving

    def receive(self, frames: Frames) -> None:
        self._heard = self.requests.now
        try:
            self._on_frames(frames)
        except MemoryError:
            self._on_no_memory()
        except Dropped as dropped:
            self._on_dropped(dropped)
        except RequestError as error:
            self.end(Disconnected(f"{self._server} is not an asyncrl server: {error}"))
        if not self.responsive and self.state is State.OPEN:
            self._set_responsive(True)

    def _on_frames(self, frames: Frames) -> None:
        stream = self._stream
        for message in (frames,) if frames[0][:1] == _ANSWER else stream.receive(frames):
            if stream is not self._stream or self.requests.lost:
                return
            first = message[0]
            if first[:1] == _ANSWER:
                number, parts = read_answer(first, self._layouts)
                self.requests.on_reply(number, len(first), parts, None)
            else:
                self._on_message(first, message[1:])

    def _on_message(self, head: Frame, frames: Frames) -> None:
        header = Header.unpack(head)
        body = decode(frames, _REPLY_DEPTH)
        match header.kind:
            case Notice.RESULT:
                self.requests.on_reply(header.id, frame_bytes(frames), body, None)
            case Notice.FAILURE:
                self.requests.on_reply(header.id, frame_bytes(frames), None, from_failure(body))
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
                    self.requests.fail_all(SessionLost(f"{self._server} ended the session: {body}"))
            case Notice.CLOSING:
                self.unreachable_cause = body or "it has shut down"
                refused = self.state is State.GREETING and body is not None
                if refused or not self.server_may_return:
                    self.end(Disconnected(f"cannot reach {self._server}: {self.unreachable_cause}"))
                else:
                    self.redial()

    def _on_catalog(self, catalog: Catalog) -> None:
        self.terms.catalog = catalog
        self.requests.release_all()
        self._link.changed()

    def on_settled(self) -> None:
        self._link.settled()

    # Connecting

    def open(self) -> None:
        self.requests.lost = None
        self._dial()

    def redial(self) -> None:
        """Connect on a new socket, since the old one may be half open or hold half a message."""
        if self.state is State.LEAVING:
            self.end(Disconnected("the client was closed"))
        elif not self.lost:
            self._link.hang_up()
            self._dial()
            self._link.changed()

    def _dial(self) -> None:
        def defer(function: Callable[[], None]) -> None:
            self._link.defer(functools.partial(self.guard, function))

        self.state = State.DIALLING
        self.responsive = False
        self._dialled = self.requests.now
        self._layouts = Table(read_plan)
        self._stream = Stream(self._link.dial(), defer, math.inf)
        self.requests.use(self._stream)

    def linked(self) -> None:
        """The socket has connected, so say hello. The server drops what the hello does not list."""
        self._left_out_of_hello = self.requests.unwanted()
        left_out = {pending.id for pending in self._left_out_of_hello}
        hello = Hello(
            protocol=PROTOCOL_VERSION,
            channel=self.channel,
            waiting=[number for number in self.requests.sent if number not in left_out],
            attempt=next(self._attempts),
        )
        self.state = State.GREETING
        self.requests.may_send = False
        self.requests.unacknowledged = []
        self.requests.notify(Notice.HELLO, hello.as_nest())

    def _on_welcome(self, welcome: Welcome) -> None:
        terms = self.terms
        terms.identity = welcome.identity
        self.check_identity()
        if self.lost:
            return
        while self._left_out_of_hello:
            self.requests.forget(self._left_out_of_hello.pop())
        failed = []
        if not welcome.resumed:
            terms.generation += 1
            event = "ended the session" if terms.epoch == welcome.epoch else "restarted"
            failed = self.requests.start_afresh(f"{self._server} {event}")
        terms.epoch = welcome.epoch
        terms.session_timeout = welcome.session_timeout
        terms.limits = welcome.limits
        terms.broadcast = welcome.broadcast
        terms.door = welcome.door
        terms.shared = welcome.shared
        self.state = State.OPEN
        self.responsive = True
        self.unreachable_cause = ""
        try:
            self.requests.resend()
            self._on_catalog(welcome.catalog)
            self._link.settled()
        finally:
            for pending, error in failed:
                pending.fail(error)

    def check_identity(self) -> None:
        found, wanted = self.terms.identity, self.only_identity
        if wanted is not None and found != wanted:
            self.end(
                ConfigError(
                    f"the server at {self._server} is now {found!r}, not {wanted!r}; "
                    "start this program again to join the new one"
                )
            )

    # Noticing a silent server

    def tick(self, now: float) -> None:
        """Ping, redial or time out. `now` counts only seconds in which the client was listening."""
        requests = self.requests
        requests.now = now
        is_open = self.state is State.OPEN
        is_idle = not (requests.sent or requests.unacknowledged)
        if is_open and is_idle and self.channel != Channel.CALLS:
            self._heard = now  # One channel is enough to watch a server that we ask nothing of.
            return
        silence = now - self._heard
        if now - max(self._heard, self._dialled) > self._timeout / 2:
            self.redial()
        elif is_open:
            requests.notify(Notice.PING)
        if self.responsive and silence > _LAGGING_SECONDS:
            self._set_responsive(False)
        if silence > self._timeout:
            cause = self.unreachable_cause or "is a server running there?"
            text = f"no answer from {self._server} for {self._timeout:g} s: {cause}"
            for pending in requests.in_order():
                if now - pending.since > self._timeout or pending.since <= self._heard:
                    requests.abort(pending, Disconnected(text))

    def _set_responsive(self, responsive: bool) -> None:
        self.responsive = responsive
        self._link.changed()

    # Running out of memory

    def guard(self, function: Callable[..., object], *args: Any) -> None:
        """Call a function that sends, and handle its running out of memory."""
        try:
            function(*args)
        except MemoryError:
            self._on_no_memory()

    def _on_no_memory(self) -> None:
        """Fail all requests. Memory ran out mid-message, so any of them may have been lost."""
        self.redial()
        cause = no_memory("this client", "a message")
        for pending in self.requests.in_order():
            self.requests.abort(pending, SessionLost(cause))

    def _on_dropped(self, dropped: Dropped) -> None:
        """Fail the request whose reply did not fit in memory, and release what it holds."""
        head = dropped.head
        number = answered_id(head) if head[:1] == _ANSWER else Header.unpack(head).id
        self.redial()  # An answer may have had definitions that later ones rely on.
        if pending := self.requests.sent.get(number):
            cause = no_memory("this client", f"a reply of {dropped.size:,} bytes")
            self.requests.abort(pending, RequestError(cause))

    # Ending

    def leave(self) -> None:
        """End all the sessions of this client."""
        self.state = State.LEAVING
        self.requests.may_send = False
        self.requests.notify(Op.LEAVE)

    def end(self, error: Error) -> None:
        if not self.lost:
            self.requests.lost = error
            self.requests.may_send = False
            self.state = State.ENDED
            self.responsive = False
            self._link.hang_up()
            self._link.changed()
            self.requests.fail_all(error)
            self.requests.forget_all()
            self._left_out_of_hello = []
