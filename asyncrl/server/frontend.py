"""Connections and sessions: takes each request once, and sees that its reply arrives."""

import asyncio
import dataclasses
import functools
import types
import uuid
from collections.abc import Callable
from typing import Any, Protocol

from asyncrl.concurrency.clock import Ticker
from asyncrl.errors import Error, RequestError, raised_by, to_failure
from asyncrl.log import log
from asyncrl.nests.codec import Frames, decode, encode, frame_bytes
from asyncrl.nests.nest import Nest
from asyncrl.protocol.limits import Limits
from asyncrl.protocol.messages import (
    ENVELOPE_DEPTH,
    PROTOCOL_VERSION,
    Catalog,
    Header,
    Notice,
    Op,
    check_size,
    read_topic,
    topic,
)
from asyncrl.protocol.server_session import Record, Request, Session
from asyncrl.protocol.stream import Stream
from asyncrl.transport import Listener, listen
from asyncrl.transport.addresses import Address
from asyncrl.transport.secret import Keys

_MOST_LANES = 100_000  # Each has its own credit, so without this a flood could make up names.


class Backend(Protocol):
    def handler(self, op: str, name: str) -> Callable[[Request], Any]:
        """What answers a request, with a nest that nothing will change, or an awaitable of one."""

    def catalog(self) -> Catalog: ...

    def always_admitted(self, name: str) -> int:
        """How many requests to `name` a client may have open, whatever their size."""

    def on_subscription(self, service: str, name: str) -> None: ...


@dataclasses.dataclass(eq=False)
class _Peer:
    """One connection of a session."""

    route: tuple[Listener, bytes]
    session: Session
    stream: Stream


class Frontend:
    def __init__(self, backend: Backend, limits: Limits, session_timeout: float) -> None:
        self.epoch = uuid.uuid4().hex
        self.sessions: dict[str, Session] = {}
        self._backend = backend
        self._limits = limits
        self._session_timeout = session_timeout
        self._listeners: list[Listener] = []
        self._peers: dict[tuple[Listener, bytes], _Peer] = {}
        self._peer_of: dict[Session, _Peer] = {}
        self._running: set[asyncio.Future[Nest]] = set()

    def start(self) -> None:
        self._ticker = Ticker(min(1.0, self._session_timeout / 8), self._expire)

    def listen(
        self, address: Address, broadcast: Address | None = None, keys: Keys | None = None
    ) -> Address:
        self._listeners.append(
            listen(
                address,
                broadcast,
                keys,
                self._receive,
                lambda frame: self._backend.on_subscription(*read_topic(frame)),
            )
        )
        return self._listeners[-1].address

    def announce(self, service: str, name: str, number: int) -> None:
        """Tell subscribers of a change. They may miss it, so it is never the only way to know."""
        message = [topic(service, name), *encode([self.epoch, number])]
        for listener in self._listeners:
            listener.announce(message)

    def notify_all(self, notice: Notice, body: Nest) -> None:
        message = _message(notice, body)
        for peer in list(self._peers.values()):
            peer.stream.send(message)

    def is_connected(self, name: str) -> bool:
        """A send to a peer whose process has died fails, and that detaches it."""
        if (session := self.sessions.get(name)) and (peer := self._peer_of.get(session)):
            peer.stream.send(_message(Notice.PONG, None))
        return session in self._peer_of

    def end_session(self, name: str) -> None:
        if session := self.sessions.pop(name, None):
            if peer := self._detach(session):
                peer.stream.send(_message(Notice.STRANGER, None))
            session.end()

    async def close(self, cause: str | None) -> None:
        self._ticker.stop()
        self.notify_all(Notice.CLOSING, cause)
        self._peers.clear()
        self._peer_of.clear()
        for name in list(self.sessions):
            self.end_session(name)
        listeners, self._listeners = self._listeners, []
        await asyncio.gather(*(listener.close() for listener in listeners))
        if self._running:
            await asyncio.wait(self._running, timeout=1.0)

    def _expire(self) -> None:
        for name, session in list(self.sessions.items()):
            peer = self._peer_of.get(session)
            if peer and peer.route[0].address.in_process:
                continue  # It has no heartbeat, and cannot die alone.
            if self._ticker.now - session.heard > self._session_timeout:
                log.warning("a silent client's session ended", seconds=self._session_timeout)
                self.end_session(name)

    def _detach(self, session: Session) -> _Peer | None:
        if peer := self._peer_of.pop(session, None):
            del self._peers[peer.route]
        return peer

    def _receive(self, listener: Listener, frames: Frames) -> None:
        if not self._listeners:
            return
        route = listener, bytes(frames[0])
        peer = self._peers.get(route)
        try:
            if peer is None:
                self._from_stranger(route, Header.unpack(frames[1]), frames[2:])
                return
            peer.session.heard = self._ticker.now
            for message in peer.stream.receive(frames[1:]):
                if route in self._peers:
                    self._from_peer(peer, Header.unpack(message[0]), message[1:])
        except RequestError as error:
            if peer:
                self._detach(peer.session)
            _tell(route, Notice.CLOSING, str(error))

    def _from_stranger(self, route: tuple[Listener, bytes], header: Header, body: Frames) -> None:
        if header.kind == Notice.HELLO:
            self._welcome(route, header.name, decode(body))
        elif header.kind != Notice.ALIVE:
            _tell(route, Notice.STRANGER)
        elif session := self.sessions.get(header.name):
            session.heard = self._ticker.now

    def _welcome(self, route: tuple[Listener, bytes], name: str, hello: Nest) -> None:
        match hello:
            case {"protocol": theirs} if theirs != PROTOCOL_VERSION:
                raise RequestError(
                    f"the server speaks protocol {PROTOCOL_VERSION} and the client {theirs!r}; "
                    "install the same asyncrl on both"
                )
            case {"attempt": int(attempt), "waiting": list(waiting)}:
                waiting = [number for number in waiting if type(number) is int]
            case _:
                raise RequestError("the hello is malformed")
        session = self.sessions.get(name)
        resumed = session is not None
        if session is None:
            session = self.sessions[name] = Session(name, self._limits.credit_bytes)
        elif attempt <= session.attempt:
            return
        session.attempt, session.heard = attempt, self._ticker.now
        session.forget(session.records.keys() - waiting)
        self._detach(session)

        def transmit(frames: Frames) -> None:
            # Its client notices the silence, connects again, and is sent what it missed.
            if not route[0].send([route[1], *frames]) and route in self._peers:
                self._detach(session)

        largest = max(self._limits.message_bytes, self._limits.weights_bytes) + (1 << 20)
        peer = _Peer(
            route, session, Stream(transmit, asyncio.get_running_loop().call_soon, largest)
        )
        self._peers[route] = self._peer_of[session] = peer
        welcome = {
            "epoch": self.epoch,
            "resumed": resumed,
            "session_timeout": self._session_timeout,
            "broadcast": str(route[0].broadcast),
            "limits": dataclasses.asdict(self._limits),
            "catalog": self._backend.catalog(),
        }
        peer.stream.send(_message(Notice.WELCOME, welcome))

    def _from_peer(self, peer: _Peer, header: Header, body: Frames) -> None:
        session = peer.session
        session.forget(header.received)
        session.catch_up()
        if header.kind == Notice.PING:
            peer.stream.send(_message(Notice.PONG, None))
        elif header.kind == Op.LEAVE:
            self.end_session(session.name)
        elif record := session.records.get(header.id):
            if record.reply:
                peer.stream.send(record.reply)
        elif len(session.credit) < _MOST_LANES and session.credit.allows(
            lane := (header.kind, header.name), self._backend.always_admitted(header.name)
        ):
            record = session.open(header.id, lane, frame_bytes(body))
            session.start(record, functools.partial(self._run, session, header, body, record))
        else:
            refusal = RequestError(f"no credit is left for {header.kind} on {header.name!r}")
            peer.stream.send(_message(Notice.FAILURE, to_failure(refusal), header.id))

    def _run(self, session: Session, header: Header, body: Frames, record: Record) -> None:
        answer = functools.partial(self._answer, session, header, record)
        try:
            check_size(header.kind, record.size, self._limits)
            # A batch is always a copy of its rows, so those may stay where they are.
            depth = self._limits.nest_depth + ENVELOPE_DEPTH
            nest = decode(body, depth, writable=header.kind != Op.INFER)
            result: Any = None
            if header.kind == Op.CANCEL:
                session.cancel(nest)
            elif header.kind == Op.CONFIRM:
                session.confirm(nest)
            else:
                handler = self._backend.handler(header.kind, header.name)
                result = handler(Request(session, header.id, nest, record.size))
        except Exception as error:
            answer(None, error)
            return
        if isinstance(result, asyncio.Future) and result.done() and not result.exception():
            result = result.result()
        if not isinstance(result, asyncio.Future | types.CoroutineType):
            answer(result, None)
            return

        def finish(done: asyncio.Future[Nest]) -> None:
            self._running.discard(done)
            record.stop = None
            error = (
                RequestError("the request was cancelled") if done.cancelled() else done.exception()
            )
            answer(None if error else done.result(), error)

        future = asyncio.ensure_future(result)
        future.add_done_callback(finish)
        self._running.add(future)
        record.stop = future.cancel

    def _answer(
        self,
        session: Session,
        header: Header,
        record: Record,
        result: Nest,
        error: BaseException | None,
    ) -> None:
        if error is None:
            try:
                record.reply = _message(Notice.RESULT, result, header.id)
            except Exception as caught:
                error = caught
        if error is not None:
            if not isinstance(error, Error):
                error = raised_by(f"{header.kind} on {header.name!r}", error)
            record.reply = _message(Notice.FAILURE, to_failure(error), header.id)
        if record.reply and session.records.get(header.id) is record:
            session.reply_bytes += frame_bytes(record.reply)
            if peer := self._peer_of.get(session):
                peer.stream.send(record.reply, urgent=header.kind == Op.INFER)


def _message(notice: Notice, body: Nest, number: int = 0) -> Frames:
    return [Header(notice, number).pack(), *encode(body, copy=False)]


def _tell(route: tuple[Listener, bytes], notice: Notice, body: Nest = None) -> None:
    listener, identity = route
    listener.send([identity, *_message(notice, body)])
