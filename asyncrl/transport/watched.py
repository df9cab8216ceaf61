"""ZeroMQ sockets on the running loop.

They are plain sockets drained from `add_reader`: `zmq.asyncio` costs several times as much for
each receive, and can lose a message when one is cancelled. A socket's descriptor signals only a
change of state, so each wake-up reads until the socket is empty, and a send asks for one more look.
"""

import asyncio
from collections.abc import Callable

import zmq

from asyncrl.concurrency.threads import in_thread
from asyncrl.nests.codec import Frames
from asyncrl.transport.addresses import Address, resolved
from asyncrl.transport.secret import Keys
from asyncrl.transport.sockets import (
    Socket,
    connect,
    open_client,
    receive_frames,
    send_frames,
)

# Plain integers, because arithmetic on pyzmq's enums costs as much as a send.
_NOW = int(zmq.DONTWAIT)
_EVENTS = int(zmq.EVENTS)
_IN = int(zmq.POLLIN)
_OUT = int(zmq.POLLOUT)
_LOOK_UP_SECONDS = 0.2  # between two tries of a host name
_MESSAGES_PER_TURN = 64  # then the loop's other work gets a turn
_LARGE_FRAME_BYTES = 1 << 20  # ends a turn, or the pieces of a large message would keep the loop


class Watched:
    """A socket whose messages go to a callback."""

    def __init__(self, opened: Socket, receive: Callable[[Frames], None]):
        self._socket = opened
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._descriptor = opened.fileno()
        self._loop.add_reader(self._descriptor, self._drain)
        self._scheduled = self._closed = False
        self._drain_soon()

    def send(self, frames: Frames) -> bool:
        """Never blocks. False if the peer is gone or has stopped reading."""
        if self._closed:
            return False
        if not self._scheduled:  # The descriptor is edge-triggered, and a send can swallow an edge.
            self._drain_soon()
        return send_frames(self._socket, frames)

    def close(self, linger: int = 0) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._descriptor)
            self._socket.close(linger)

    def _drain_soon(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._drain)

    def _drain(self) -> None:
        self._scheduled = True
        drained = False
        try:
            for _ in range(_MESSAGES_PER_TURN):
                if drained := self._closed or not self._readable():
                    break
                if self._take_one() >= _LARGE_FRAME_BYTES:
                    break
        finally:
            self._scheduled = False
            if not drained:
                self._drain_soon()

    def _take_one(self) -> int:
        """Returns its size."""
        frames = receive_frames(self._socket, _NOW)
        self._receive(frames)
        return sum(map(len, frames))

    def _readable(self) -> bool:
        return bool(self._socket.get(_EVENTS) & _IN)  # type: ignore[operator]


class RouterSocket(Watched):
    """A server's socket. `receive(identity, frames)` gets each message."""

    def __init__(self, opened: Socket, receive: Callable[[bytes, Frames], None]) -> None:
        super().__init__(opened, lambda _: None)
        self._receive_from = receive

    def send_to(self, identity: bytes, frames: Frames) -> bool:
        if not self._scheduled:
            self._drain_soon()
        return not self._closed and send_frames(self._socket, [identity, *frames])

    def take_news(self) -> None:
        """Have the socket note the connections that have ended, so that a send to one fails."""
        self._readable()
        self._drain_soon()

    def _take_one(self) -> int:
        identity = self._socket.recv(_NOW)
        frames = receive_frames(self._socket, _NOW)
        self._receive_from(identity, frames)
        return sum(map(len, frames))


class _Dialled(Watched):
    """A socket that connects to a server. A host name is looked up first, off the loop."""

    def __init__(self, opened: Socket, address: Address, receive: Callable[[Frames], None]) -> None:
        super().__init__(opened, receive)
        self._address = address
        if address.named:
            self._look_up()
        else:
            connect(opened, address)

    def _look_up(self) -> None:
        if not self._closed:
            in_thread("look-up", resolved, self._address).add_done_callback(self._on_looked_up)

    def _on_looked_up(self, looking: asyncio.Future[Address | None]) -> None:
        if (found := looking.result()) and not self._closed:
            connect(self._socket, found)
            self._drain_soon()
        else:
            self._loop.call_later(_LOOK_UP_SECONDS, self._look_up)


class Dealer(_Dialled):
    """A client's socket. `linked` hears when it has connected (True) and when it broke."""

    def __init__(
        self,
        address: Address,
        keys: Keys | None,
        receive: Callable[[Frames], None],
        linked: Callable[[bool], None],
    ) -> None:
        # With `immediate` and no high-water mark, the socket is writable exactly while connected.
        opened = open_client(zmq.DEALER, keys, immediate=1, sndhwm=0, rcvhwm=0)
        self._linked = linked
        self._connected = False
        super().__init__(opened, address, receive)

    def _readable(self) -> bool:
        events: int = self._socket.get(_EVENTS)  # type: ignore[assignment]
        if events & _IN:
            return True
        if bool(events & _OUT) != self._connected:
            self._connected = not self._connected
            self._loop.call_soon(self._report, self._connected)
        return False

    def _report(self, connected: bool) -> None:
        if not self._socket.closed:
            self._linked(connected)


class Subscriber(_Dialled):
    def __init__(
        self, address: Address, keys: Keys | None, receive: Callable[[Frames], None]
    ) -> None:
        super().__init__(open_client(zmq.SUB, keys), address, receive)

    def subscribe(self, topic: bytes) -> None:
        self._socket.subscribe(topic)
        self._drain_soon()
