"""ZeroMQ sockets on the running loop.

They are plain sockets drained from `add_reader`: `zmq.asyncio` costs several times as much for
each receive, and can lose a message when one is cancelled.
"""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Callable

import zmq
from zmq.utils import z85

from asyncrl.nests.codec import Frames
from asyncrl.transport.addresses import Address
from asyncrl.transport.families import Ipv6Search
from asyncrl.transport.secret import Keys

# Plain integers, because arithmetic on pyzmq's enums costs as much as a send.
_EVENTS, _IN, _OUT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.POLLOUT)
_NOW, _NOW_AND_MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_MESSAGES_PER_TURN = 64  # then the loop's other work gets a turn
_BYTES_PER_TURN = 4 << 20  # or the pieces of a large message would keep the loop to themselves

Socket = zmq.Socket[bytes]
_Context = zmq.Context[Socket]


@functools.cache
def _shared_context(_pid: int) -> _Context:
    """One for each process, since a context does not survive a fork."""
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 1 << 14)
    return context


def open_socket(
    kind: int, address: Address, context: _Context | None = None, **options: int
) -> Socket:
    opened = (context or _shared_context(os.getpid())).socket(kind)
    defaults = {"linger": 0, "ipv6": address.ipv6, "tcp_keepalive": 1, "reconnect_ivl": 25}
    for name, value in (defaults | {"reconnect_ivl_max": 200} | options).items():
        setattr(opened, name, value)
    return opened


def open_client(kind: int, address: Address, keys: Keys | None, **options: int) -> Socket:
    opened = open_socket(kind, address, None, **options)
    if keys:
        opened.curve_serverkey = public_key(keys.server)
        opened.curve_publickey, opened.curve_secretkey = public_key(keys.client), keys.client
    return opened


def _redial_over_ipv6(opened: Socket, address: Address) -> None:
    opened.disconnect(str(address))
    opened.ipv6 = True
    opened.connect(str(address))


def public_key(private: bytes) -> bytes:
    return z85.decode(zmq.curve_public(z85.encode(private)))


class Watched:
    """A socket whose messages go to a callback."""

    def __init__(self, opened: Socket, receive: Callable[[Frames], None]):
        self._socket = opened
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._descriptor = opened.fileno()
        self._loop.add_reader(self._descriptor, self._drain)
        self._scheduled = False
        self._drain_soon()

    def send(self, frames: Frames) -> bool:
        """Never blocks. False if the peer is gone or has stopped reading."""
        if self._socket.closed:
            return False
        send = self._socket.send
        try:
            for frame in frames[:-1]:
                send(frame, _NOW_AND_MORE, False)
            send(frames[-1], _NOW, False)
        except zmq.ZMQError:
            return False
        finally:
            self._drain_soon()  # The descriptor is edge-triggered, and a send can swallow an edge.
        return True

    def close(self, linger: int = 0) -> None:
        if not self._socket.closed:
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
                if drained := self._socket.closed or not self._readable():
                    break
                frames = [self._socket.recv(_NOW, False)]
                while frames[-1].more:
                    frames.append(self._socket.recv(_NOW, False))
                self._receive([frame.buffer for frame in frames])
                if sum(map(len, frames)) >= _BYTES_PER_TURN:
                    break
        finally:
            self._scheduled = False
            if not drained:
                self._drain_soon()

    def _events(self) -> int:
        return int(self._socket.get(_EVENTS))

    def _readable(self) -> bool:
        return bool(self._events() & _IN)


class _Dialled(Watched):
    """A socket that connects to a server, over the family of addresses on which that answers."""

    def __init__(self, opened: Socket, address: Address, receive: Callable[[Frames], None]) -> None:
        opened.connect(str(address))
        super().__init__(opened, receive)
        self._address = address
        self._search = Ipv6Search(address, self._on_found)

    def close(self, linger: int = 0) -> None:
        self._search.close()
        super().close(linger)

    def _on_found(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._move_to_ipv6)

    def _move_to_ipv6(self) -> None:
        if not self._socket.closed:
            _redial_over_ipv6(self._socket, self._address)
            self._drain_soon()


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
        opened = open_client(zmq.DEALER, address, keys, immediate=1, sndhwm=0, rcvhwm=0)
        self._linked = linked
        self._connected = False
        super().__init__(opened, address, receive)

    def _move_to_ipv6(self) -> None:
        if not self._connected:  # A server on both families may have started between two probes.
            super()._move_to_ipv6()

    def _readable(self) -> bool:
        events = self._events()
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
        super().__init__(open_client(zmq.SUB, address, keys), address, receive)

    def subscribe(self, topic: bytes) -> None:
        self._socket.subscribe(topic)
        self._drain_soon()


class Heartbeat:
    """Repeats a message from a thread and a socket of its own, however busy the loop is."""

    def __init__(
        self, address: Address, keys: Keys | None, message: bytes, interval: float
    ) -> None:
        self._stopped = threading.Event()
        threading.Thread(
            target=self._beat,
            args=(address, keys, message, interval),
            name="asyncrl-alive",
            daemon=True,
        ).start()

    def close(self) -> None:
        self._stopped.set()

    def _beat(self, address: Address, keys: Keys | None, message: bytes, interval: float) -> None:
        must_move = threading.Event()
        with (
            open_client(zmq.DEALER, address, keys, sndhwm=4) as opened,
            contextlib.closing(Ipv6Search(address, must_move.set)),
        ):
            opened.connect(str(address))
            while not self._stopped.wait(interval):
                if must_move.is_set():
                    must_move.clear()
                    _redial_over_ipv6(opened, address)
                with contextlib.suppress(zmq.Again):
                    opened.send(message, _NOW)
