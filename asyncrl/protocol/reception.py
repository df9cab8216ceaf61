"""The server's side of the protocol, without sockets or clocks.

Messages come in on *links*, each of which is one connection. A link that has said hello is a `Peer`
of a `Session`. A client has a session for each of its channels, and they end together. Each new
request gets a record, and goes to the `Owner`, which does the work.
"""

import functools
import struct
import uuid
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from asyncrl.errors import RequestError, to_failure
from asyncrl.nests.codec import Frame, Frames, decode, frame_bytes
from asyncrl.nests.nest import Nest
from asyncrl.protocol.frames import CALL, CALL_HEADER, NUMBER, PASTS, SHARED, read_tickets
from asyncrl.protocol.handshake import Hello, Introduction, Welcome, read_hello
from asyncrl.protocol.limits import MOST_OBJECTS, Limits
from asyncrl.protocol.messages import (
    ENVELOPE_DEPTH,
    Header,
    Notice,
    Op,
    check_size,
    encode_notice,
    most_objects,
)
from asyncrl.protocol.routes import Slots, Table, read_route
from asyncrl.protocol.server_session import CallMessage, Peer, Record, Request, Session
from asyncrl.protocol.stream import Dropped, Stream, no_memory

_MOST_LANES = 100_000  # Each has its own credit, so without this a flood could make up names.
_MOST_RUNS = 1 << 16
_CALL = bytes([CALL])


class Owner(Protocol):
    """What does the I/O and the work. `server.frontend.Frontend` implements it."""

    def send(self, link: Any, frames: Frames) -> bool:
        """Send frames. Returns False if the link is gone."""

    def defer(self, function: Callable[[], None]) -> object:
        """Call `function` later, once the caller has had the chance to send more messages."""

    def admits(self, link: Any, hello: Frames) -> bool:
        """Whether the sender of this hello may have a session."""

    def introduce(self, link: Any) -> Introduction:
        """The fields of a welcome that only the owner knows."""

    def evict(self, client: str, cause: str) -> None:
        """Log the cause, and call `Reception.end_client` with it."""

    def always_admitted(self, name: str) -> int:
        """How many requests to `name` a session may have open, whatever their size."""

    def run(self, record: Record, request: Request) -> None:
        """Start a request. Unless it is stopped, it ends with the session's `reply` or `fail`."""

    def infer(self, message: CallMessage) -> None:
        """Start a model call. It ends with the session's `answer` or `fail`."""


class Reception:
    def __init__(self, owner: Owner, limits: Limits, session_timeout: float) -> None:
        self.epoch = uuid.uuid4().hex
        self.now = 0.0
        self.clients: dict[str, dict[str, Session]] = {}
        """Each client's sessions, by channel."""
        self._owner = owner
        self._limits = limits
        self._session_timeout = session_timeout
        self._peers: dict[Hashable, Peer] = {}
        self._closed = False

    def receive(self, link: Hashable, frames: Frames) -> None:
        """Handle frames from a link. A message that cannot be read at all closes the connection."""
        peer = self._peers.get(link)
        try:
            if peer is None:
                self._from_stranger(link, frames)
            else:
                self._on_frames(peer, frames)
        except MemoryError:
            if peer:
                peer.session.on_no_memory()
        except RequestError as error:
            self._hang_up(link, error)

    def share(self, label: bytes, memory: memoryview) -> None:
        """Take the memory that came with this `share_label`."""
        channel, _, client = label.decode(errors="replace").partition("/")
        if session := self.clients.get(client, {}).get(channel):
            session.memory = memory
            if session.peer:
                session.peer.stream.send(encode_notice(Notice.SHARED))

    def silent_clients(self) -> list[str]:
        """The clients that have been silent for longer than the session timeout."""
        return [
            name
            for name, sessions in self.clients.items()
            if self.now - max(one.heard for one in sessions.values()) > self._session_timeout
        ]

    def peers_of(self, client: str) -> list[Peer]:
        return [one.peer for one in self.clients.get(client, {}).values() if one.peer]

    def notify_all(self, notice: Notice, body: Nest, channel: str | None = None) -> None:
        frames = encode_notice(notice, body)
        for peer in list(self._peers.values()):
            if channel in (None, peer.session.channel):
                peer.stream.send_ahead(frames)  # or they would pile up behind an unread reply

    def end_client(self, name: str, cause: str | None = None) -> None:
        """End a client's sessions.

        With a cause, the client fails its requests. Without one, it sends most of them again.
        """
        for session in self.clients.pop(name, {}).values():
            if peer := self._detach(session):
                peer.stream.send_ahead(encode_notice(Notice.STRANGER, cause))
            session.end()

    def close(self, cause: str | None) -> None:
        self._closed = True
        for peer in list(self._peers.values()):
            self._detach(peer.session)
            peer.stream.send_ahead(encode_notice(Notice.CLOSING, cause))
        for name in list(self.clients):
            self.end_client(name)

    def _on_frames(self, peer: Peer, frames: Frames) -> None:
        session = peer.session
        session.heard = self.now
        session.known = True
        if frames[0][:1] == _CALL:
            self._on_call(peer, frames[0])
            return
        try:
            messages = peer.stream.receive(frames)
        except Dropped as dropped:
            self._on_dropped(peer, dropped)
            return
        for frame, *body in messages:
            if session.peer is not peer:
                break
            if frame[:1] == _CALL:
                self._on_call(peer, frame)
            else:
                self._on_message(peer, Header.unpack(frame), body)

    def _on_call(self, peer: Peer, frame: Frame, refusal: RequestError | None = None) -> None:
        """Read the frame of a model call, which `frames.CALL_HEADER` describes, and start it."""
        try:
            _, flags, slot, rows, number, floor, pin, acks, defined = CALL_HEADER.unpack_from(frame)
        except struct.error:
            raise RequestError("a call is cut short") from None
        session = peer.session
        definition_at = CALL_HEADER.size + 8 * acks
        rows_at = definition_at + defined
        if rows_at > len(frame):
            raise RequestError("a call is cut short")
        if acks:
            session.forget(struct.unpack_from(f"<{acks}Q", frame, CALL_HEADER.size))
        if defined:
            peer.routes.define(slot, frame[definition_at:rows_at])
        try:
            if refusal:
                raise refusal
            route = peer.routes[slot]
            tickets = None
            if flags & PASTS:
                tickets, rows_at = read_tickets(frame, rows_at, rows)
            payload = frame[rows_at:]
            plan = route.plan
            size = rows * plan.row_bytes if flags & SHARED else len(payload)
            message = CallMessage(session, number, route.lane, size + len(route.options))
            if message.size > self._limits.message_bytes:
                check_size(Op.INFER, message.size, self._limits)
            if flags & SHARED:
                message.chunks = _shared_chunks(session, payload, size, plan.row_bytes)
            else:
                message.chunks = [plan.open(payload, rows, self._limits.objects)]
        except RequestError as error:
            self._refuse(peer, number, error)
            return
        message.route = route
        message.rows = rows
        message.flags = flags
        message.floor = floor
        message.tickets = tickets
        message.pin = None if pin < 0 else pin
        if self._admit(peer, message):
            session.start(self._owner.infer, message)

    def _on_message(self, peer: Peer, header: Header, body: Frames) -> None:
        session = peer.session
        session.forget(header.received)
        if header.kind == Notice.PING:
            peer.stream.send_ahead(encode_notice(Notice.PONG))
        elif header.kind == Op.LEAVE:
            self.end_client(session.client)
        else:
            record = Record(session, header.id, (header.kind, header.name), frame_bytes(body))
            if self._admit(peer, record):
                session.start(functools.partial(self._run, session, body), record)

    def _on_dropped(self, peer: Peer, dropped: Dropped) -> None:
        """Refuse a request that did not fit in memory. Its acks and its definition still count."""
        refusal = RequestError(no_memory("the server", f"a request of {dropped.size:,} bytes"))
        if dropped.head[:1] == _CALL:
            self._on_call(peer, dropped.head, refusal)
        else:
            header = Header.unpack(dropped.head)
            peer.session.forget(header.received)
            self._refuse(peer, header.id, refusal)

    def _admit(self, peer: Peer, record: Record) -> bool:
        """Record a request, and return whether to run it.

        A repeated request gets its reply again.
        """
        session = peer.session
        lane = record.lane
        if known := session.records.get(record.id):
            session.send_again(known)
            return False
        credit = session.credit
        if len(credit.used) < _MOST_LANES and credit.take(
            lane, record.size, self._owner.always_admitted
        ):
            session.records[record.id] = record
            return True
        refusal = RequestError("no credit is left for {} on {!r}".format(*lane))
        self._refuse(peer, record.id, refusal)
        return False

    def _refuse(self, peer: Peer, number: int, error: RequestError) -> None:
        if known := peer.session.records.get(number):  # It was taken when it first came.
            peer.session.send_again(known)
        else:  # No budget counts it, so it must not wait behind a reply that is never read.
            peer.stream.send_ahead(encode_notice(Notice.FAILURE, to_failure(error), number))

    def _hang_up(self, link: Hashable, cause: RequestError) -> None:
        if peer := self._peers.get(link):
            self._detach(peer.session)
        self._owner.send(link, encode_notice(Notice.CLOSING, str(cause)))

    def _run(self, session: Session, body: Frames, record: Record) -> None:
        op, _ = record.lane
        check_size(op, record.size, self._limits)
        depth = self._limits.nest_depth + ENVELOPE_DEPTH
        nest = decode(body, depth, objects=most_objects(op, self._limits))
        session.check_unheld(record.id)
        request = Request(session, record.id, op, nest, record.size)
        if op == Op.CANCEL or op == Op.CONFIRM:
            number = request.read(int)
            session.reply(record, None)
            settle = session.cancel if op == Op.CANCEL else session.confirm
            settle(number)
        else:
            self._owner.run(record, request)

    def _from_stranger(self, link: Hashable, frames: Frames) -> None:
        """A message on a link that has no session."""
        if self._closed:
            return
        header = Header(Op.INFER) if frames[0][:1] == _CALL else Header.unpack(frames[0])
        if header.kind == Notice.HELLO:
            if not self._owner.admits(link, frames):
                raise RequestError(
                    "without a secret it admits only the user that runs it; give both sides a "
                    "secret, or start the server with insecure=True (--insecure)"
                )
            self._welcome(link, header.name, read_hello(decode(frames[1:], objects=MOST_OBJECTS)))
        elif header.kind == Notice.ALIVE:
            for session in self.clients.get(header.name, {}).values():
                session.heard = self.now
        else:
            self._owner.send(link, encode_notice(Notice.STRANGER))

    def _welcome(self, link: Hashable, client: str, hello: Hello) -> None:
        channel = hello.channel.value
        sessions = self.clients.setdefault(client, {})
        if channel not in sessions:
            evict = functools.partial(self._owner.evict, client)
            sessions[channel] = Session(client, channel, self._limits, evict)
        elif hello.attempt <= sessions[channel].attempt:
            return
        session = sessions[channel]
        session.attempt = hello.attempt
        session.heard = self.now
        self._detach(session)
        waiting = set(hello.waiting)
        session.forget([number for number in session.records if number not in waiting])

        peer = self._attach(link, session)
        welcome = Welcome(
            epoch=self.epoch,
            resumed=session.known,
            session_timeout=self._session_timeout,
            limits=self._limits,
            shared=session.memory is not None,
            **self._owner.introduce(link),
        )
        peer.stream.send(encode_notice(Notice.WELCOME, welcome.as_nest()))

    def _attach(self, link: Hashable, session: Session) -> Peer:
        has_gap = False

        def transmit(frames: Frames) -> None:
            nonlocal has_gap
            # Nothing may follow a gap. The client connects again, and is sent what it missed.
            has_gap = has_gap or not self._owner.send(link, frames)
            if has_gap and session.peer is peer:
                self._detach(session)

        def defer(function: Callable[[], None]) -> None:
            self._owner.defer(functools.partial(session.guard, function))

        limits = self._limits
        largest = max(limits.message_bytes, limits.weights_bytes) + (1 << 20)
        stream = Stream(transmit, defer, largest)
        routes = Table(functools.partial(read_route, limits=limits))
        peer = Peer(link, session, stream, routes, Slots())
        session.peer = self._peers[link] = peer
        return peer

    def _detach(self, session: Session) -> Peer | None:
        """Separate the session from its connection. The session lives on until it times out."""
        peer = session.peer
        session.peer = None
        if peer:
            del self._peers[peer.link]
            peer.stream.clear()
        return peer


def _shared_chunks(session: Session, payload: Frame, size: int, row_bytes: int) -> list[Any]:
    """The runs of rows that `payload` points at, which must be `size` bytes in all."""
    if session.memory is None:
        raise RequestError("the rows are in shared memory, and this session shares none")
    if row_bytes and len(payload) % 16 == 0 and len(payload) <= 16 * _MOST_RUNS:
        numbers = [number for (number,) in NUMBER.iter_unpack(payload)]
        runs = zip(numbers[::2], numbers[1::2], strict=True)
        chunks = [session.memory[offset : offset + length] for offset, length in runs]
        if sum(map(len, chunks)) == size and not any(len(c) % row_bytes for c in chunks):
            return chunks
    raise RequestError("the rows do not lie whole inside the shared memory")
