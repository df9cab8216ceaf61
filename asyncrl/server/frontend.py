"""The server's sockets and clock, between the protocol's `Reception` and the services."""

import asyncio
import types
from collections.abc import Callable

from asyncrl.concurrency.clocks import Ticker
from asyncrl.errors import RequestError, unknown_name
from asyncrl.log import log
from asyncrl.nests.codec import Frames, encode
from asyncrl.nests.nest import Nest
from asyncrl.protocol.handshake import Introduction, catalog_as_nest
from asyncrl.protocol.limits import Limits
from asyncrl.protocol.messages import Channel, Notice, encode_notice, read_topic, topic
from asyncrl.protocol.reception import Owner, Reception
from asyncrl.protocol.server_session import CallMessage, Record, Request
from asyncrl.server.services import Services
from asyncrl.transport import Listener, listen
from asyncrl.transport.addresses import Address
from asyncrl.transport.fd_passing import MemoryReceiver, open_receiver
from asyncrl.transport.listener import SocketListener
from asyncrl.transport.secret import Keys

_Link = tuple[Listener, bytes]
"""A listener, and a peer's identity on it."""


class Frontend(Owner):
    def __init__(self, services: Services, limits: Limits, session_timeout: float) -> None:
        self.reception = Reception(self, limits, session_timeout)
        self.services = services
        services.announce = self.announce
        services.clients = self.reception.clients
        self.identity = ""
        self._session_timeout = session_timeout
        self._listeners: list[Listener] = []
        self._memory_receiver: MemoryReceiver | None = None
        self._running: set[asyncio.Future[Nest]] = set()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._ticker = Ticker(min(1.0, self._session_timeout / 8), self._tick)

    def listen(
        self,
        address: Address,
        broadcast: Address | None = None,
        keys: Keys | None = None,
        insecure: bool = False,
    ) -> Address:
        def on_subscription(frame: bytes) -> None:
            self.services.on_subscription(*read_topic(frame))

        receive = self.reception.receive
        listener = listen(address, broadcast, keys, receive, on_subscription, insecure)
        self._listeners.append(listener)
        if not address.in_process:
            self._memory_receiver = open_receiver(self.reception.share)
        return listener.address

    def announce(self, service: str, name: str, number: int) -> None:
        """Tell subscribers of a change. Announcements can be lost, so clients also poll."""
        frames = [topic(service, name), *encode([self.reception.epoch, number])]
        for listener in self._listeners:
            listener.announce(frames)

    def send_catalog(self) -> None:
        catalog = catalog_as_nest(self.services.catalog())
        self.reception.notify_all(Notice.CATALOG, catalog, Channel.CALLS)

    def is_connected(self, client: str) -> bool:
        """Test by sending. A send to a dead process fails, which detaches its peer."""
        for peer in self.reception.peers_of(client):
            peer.stream.send_ahead(encode_notice(Notice.PONG))
        return bool(self.reception.peers_of(client))

    async def close(self, cause: str | None) -> None:
        self._ticker.stop()
        self.reception.close(cause)
        if self._memory_receiver:
            self._memory_receiver.close()
        listeners = self._listeners
        self._listeners = []
        await asyncio.gather(*(listener.close() for listener in listeners))
        if self._running:
            await asyncio.wait(self._running, timeout=1.0)

    # What the reception asks of its owner

    def infer(self, message: CallMessage) -> None:
        keys = self.services.keys
        if (key := keys.get(message.route.key)) is None:
            raise unknown_name("model", message.route.key, self.services.address, keys)
        key.infer(message)

    def send(self, link: _Link, frames: Frames) -> bool:
        listener, identity = link
        return listener.send(identity, frames)

    def admits(self, link: _Link, hello: Frames) -> bool:
        listener, _ = link
        return not isinstance(listener, SocketListener) or listener.admits(hello)

    def always_admitted(self, name: str) -> int:
        keys = self.services.keys
        return keys[name].largest_min_batch if name in keys else 1

    def evict(self, client: str, cause: str) -> None:
        log.warning("a client's session ended", cause=cause)
        self.reception.end_client(client, cause)

    def defer(self, function: Callable[[], None]) -> None:
        self._loop.call_soon(function)

    def introduce(self, link: _Link) -> Introduction:
        listener, _ = link
        receiver = None if listener.address.in_process else self._memory_receiver
        return Introduction(
            broadcast=str(listener.broadcast),
            catalog=self.services.catalog(),
            door=receiver.name if receiver else None,
            identity=self.identity,
        )

    def run(self, record: Record, request: Request) -> None:
        """Reply with the handler's result: at once, or when its awaitable is done."""
        session = request.session
        result = self.services.answer(request, record.lane[1])
        if isinstance(result, asyncio.Future) and result.done() and not result.exception():
            result = result.result()
        if not isinstance(result, asyncio.Future | types.CoroutineType):
            session.reply(record, result)
            return

        def finish(done: asyncio.Future[Nest]) -> None:
            self._running.discard(done)
            error = RequestError("it was cancelled") if done.cancelled() else done.exception()
            if record.over:
                return
            if error:
                session.fail(record, error)
            else:
                session.reply(record, done.result())

        future = asyncio.ensure_future(result)
        future.add_done_callback(finish)
        self._running.add(future)
        record.stop = lambda _: future.cancel()

    def _tick(self) -> None:
        self.reception.now = self._ticker.now
        for client in self.reception.silent_clients():
            # One in this process has no heartbeat, and cannot die alone.
            links = [peer.link for peer in self.reception.peers_of(client)]
            if not any(listener.address.in_process for listener, _ in links):
                log.warning("a silent client's session ended", seconds=self._session_timeout)
                self.reception.end_client(client)
