"""ZeroMQ sockets on the running loop.

They are plain sockets drained from `add_reader`: `zmq.asyncio` costs several times as much for
each receive, and can lose a message when one is cancelled.
"""

import asyncio
import contextlib
import dataclasses
import functools
import os
import socket
import stat
import threading
from collections.abc import Callable

import zmq

from asyncrl.protocol.addresses import Address, parse_address
from asyncrl.protocol.codec import Frames
from asyncrl.protocol.errors import ConfigError
from asyncrl.protocol.stream import PIECE_BYTES

# Plain integers, because arithmetic on pyzmq's enums costs as much as a send.
_EVENTS, _IN, _OUT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.POLLOUT)
_NOW, _NOW_AND_MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_MESSAGES_PER_TURN = 64  # then the loop's other work gets a turn
_UNREAD_MESSAGES = 100_000  # more than credit lets a well-behaved client leave unread
_FLUSH_MILLISECONDS = 200

_Socket = zmq.Socket[bytes]
_Context = zmq.Context[_Socket]


@functools.cache
def _shared_context(_pid: int) -> _Context:
    """One for each process, since a context does not survive a fork."""
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 1 << 14)
    return context


def _open(kind: int, address: Address, context: _Context | None = None, **options: int) -> _Socket:
    opened = (context or _shared_context(os.getpid())).socket(kind)
    defaults = {"linger": 0, "ipv6": address.ipv6, "tcp_keepalive": 1, "reconnect_ivl": 25}
    for name, value in (defaults | {"reconnect_ivl_max": 200} | options).items():
        setattr(opened, name, value)
    return opened


class _Watched:
    """A socket whose messages go to a callback."""

    def __init__(self, opened: _Socket, address: Address, receive: Callable[[Frames], None]):
        self._socket = opened
        self._receive = receive
        # In one process the receiver would get the sender's own memory, and it may write to it.
        self._copy = address.scheme == "inproc"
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
                send(frame, _NOW_AND_MORE, self._copy)
            send(frames[-1], _NOW, self._copy)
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
        finally:
            self._scheduled = False
            if not drained:
                self._drain_soon()

    def _events(self) -> int:
        return int(self._socket.get(_EVENTS))

    def _readable(self) -> bool:
        return bool(self._events() & _IN)


class Dealer(_Watched):
    """A client's socket. `linked` hears when it has connected (True) and when it broke."""

    def __init__(
        self, address: Address, receive: Callable[[Frames], None], linked: Callable[[bool], None]
    ) -> None:
        # With `immediate` and no high-water mark, the socket is writable exactly while connected.
        opened = _open(zmq.DEALER, address, immediate=1, sndhwm=0, rcvhwm=0)
        opened.connect(str(address))
        self._linked = linked
        self._connected = False
        super().__init__(opened, address, receive)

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


class Subscriber(_Watched):
    def __init__(self, address: Address, receive: Callable[[Frames], None]) -> None:
        opened = _open(zmq.SUB, address)
        opened.connect(str(address))
        super().__init__(opened, address, receive)

    def subscribe(self, topic: bytes) -> None:
        self._socket.subscribe(topic)
        self._drain_soon()


class Heartbeat:
    """Repeats a message from a thread and a socket of its own, however busy the loop is."""

    def __init__(self, address: Address, message: bytes, interval: float) -> None:
        self._stopped = threading.Event()
        threading.Thread(
            target=self._beat, args=(address, message, interval), name="asyncrl-alive", daemon=True
        ).start()

    def close(self) -> None:
        self._stopped.set()

    def _beat(self, address: Address, message: bytes, interval: float) -> None:
        with _open(zmq.DEALER, address, sndhwm=4) as opened:
            opened.connect(str(address))
            while not self._stopped.wait(interval):
                with contextlib.suppress(zmq.Again):
                    opened.send(message, _NOW)


class Listener:
    """A server's two sockets at one address: ROUTER for requests, XPUB for announcements.

    Each message to `receive` starts with the peer's identity, and so must each one to `send`.
    """

    def __init__(
        self,
        address: Address,
        broadcast: Address | None,
        receive: Callable[["Listener", Frames], None],
        subscribed: Callable[[bytes], None],
    ) -> None:
        # A context of its own, because only ending a context waits for the port to be free.
        self._context = None if address.scheme == "inproc" else zmq.Context()
        self._paths: list[str] = []
        self._subscribed = subscribed
        try:
            router, self.address = self._bind(
                zmq.ROUTER,
                address,
                router_mandatory=1,
                sndhwm=_UNREAD_MESSAGES,
                rcvhwm=64,
                maxmsgsize=2 * PIECE_BYTES,
                backlog=4096,
            )
            publisher, self.broadcast = self._bind(
                zmq.XPUB, broadcast or _beside(address), xpub_verbose=1, maxmsgsize=1 << 16
            )
        except BaseException:
            if self._context:
                self._context.destroy()
            self._unlink()
            raise
        self._router = _Watched(router, address, functools.partial(receive, self))
        self._publisher = _Watched(publisher, address, self._on_subscription)
        self.send = self._router.send
        self.announce = self._publisher.send

    async def close(self) -> None:
        self._router.close(_FLUSH_MILLISECONDS)
        self._publisher.close()
        self._unlink()
        if self._context:
            await asyncio.to_thread(self._context.term)

    def _bind(self, kind: int, address: Address, **options: int) -> tuple[_Socket, Address]:
        opened = _open(kind, address, self._context, **options)
        try:
            opened.bind(str(_bindable(address)))
        except (zmq.ZMQError, OSError) as error:
            opened.close()
            cause = error.strerror if isinstance(error, OSError) else os.strerror(error.errno or 0)
            raise ConfigError(f"cannot listen on {address}: {cause}; use another address") from None
        if address.scheme == "ipc":
            self._paths.append(address.host)
        if address.scheme == "tcp":
            port = int(opened.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
            address = dataclasses.replace(address, port=port)
        return opened, address

    def _unlink(self) -> None:
        while self._paths:
            with contextlib.suppress(OSError):
                os.unlink(self._paths.pop())

    def _on_subscription(self, frames: Frames) -> None:
        if frames[0][:1] == b"\x01":
            self._subscribed(bytes(frames[0][1:]))


def _beside(address: Address) -> Address:
    if address.scheme == "tcp":
        return dataclasses.replace(address, port=0)
    return parse_address(f"{address}.pub")


def _bindable(address: Address) -> Address:
    if address.scheme == "tcp" and not address.ipv6:
        # ZeroMQ reads a name in a bind address as that of a network interface.
        return dataclasses.replace(address, host=socket.gethostbyname(address.host))
    if address.scheme == "ipc" and os.path.lexists(address.host):
        # ZeroMQ would delete whatever is there, a live server's socket included.
        if not stat.S_ISSOCK(os.lstat(address.host).st_mode):
            raise OSError(0, "a file is in the way")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(address.host) == 0:
                raise OSError(0, "Address already in use")
    return address
