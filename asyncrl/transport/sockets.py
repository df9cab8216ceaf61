"""Opening ZeroMQ sockets, moving frames through them, and the two that threads use.

Those that a loop uses are in `watched`.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable

import zmq
from zmq.utils import z85

from asyncrl.concurrency.threads import start_thread
from asyncrl.nests.codec import Frames
from asyncrl.transport.addresses import Address, resolved
from asyncrl.transport.secret import Keys

# Plain integers, because arithmetic on pyzmq's enums costs as much as a send.
_NOW = int(zmq.DONTWAIT)
_NOW_AND_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_LARGE_COPY_BYTES = 64 << 10  # From here, ZeroMQ reads a frame where it lies.
# `zmq.Socket.send` wraps it in Python, for socket types that are still drafts.
_send: Callable[..., object] = zmq.backend.Socket.send

Socket = zmq.Socket[bytes]
_Context = zmq.Context[Socket]


@functools.cache
def _shared_context(_pid: int) -> _Context:
    """One for each process, since a context does not survive a fork."""
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 1 << 14)
    return context


def open_socket(kind: int, context: _Context | None = None, **options: int) -> Socket:
    opened = (context or _shared_context(os.getpid())).socket(kind)
    defaults = {"linger": 0, "tcp_keepalive": 1, "reconnect_ivl": 25}
    for name, value in (defaults | {"reconnect_ivl_max": 200} | options).items():
        setattr(opened, name, value)
    return opened


def open_client(kind: int, keys: Keys | None, **options: int) -> Socket:
    opened = open_socket(kind, None, **options)
    if keys:
        opened.curve_serverkey = public_key(keys.server)
        opened.curve_publickey = public_key(keys.client)
        opened.curve_secretkey = keys.client
    return opened


def connect(opened: Socket, address: Address) -> None:
    opened.ipv6 = address.ipv6
    opened.connect(str(address))


def public_key(private: bytes) -> bytes:
    return z85.decode(zmq.curve_public(z85.encode(private)))


def send_frames(opened: Socket, frames: Frames) -> bool:
    """Never blocks. False if the peer is gone or has stopped reading."""
    try:
        for frame in frames[:-1]:
            _send(opened, frame, _NOW_AND_MORE, len(frame) < _LARGE_COPY_BYTES)
        _send(opened, frames[-1], _NOW, len(frames[-1]) < _LARGE_COPY_BYTES)
    except zmq.ZMQError:
        return False
    return True


def receive_frames(opened: Socket, flags: int = 0) -> Frames:
    frame = opened.recv(flags, False)
    frames: Frames = [frame.buffer]
    while frame.more:
        frame = opened.recv(flags, False)
        frames.append(frame.buffer)
    return frames


class BlockingDealer:
    """A client's socket for a thread without a loop. It queues what is sent until it connects."""

    broken = False
    """Always False, since libzmq connects again by itself."""

    def __init__(self, address: Address, keys: Keys | None, seconds: float) -> None:
        """`receive` waits for `seconds` at most."""
        self._socket = open_client(zmq.DEALER, keys, sndhwm=0, rcvhwm=0)
        self._socket.rcvtimeo = max(1, int(1000 * seconds))
        connect(self._socket, resolved(address) or address)
        self.send = functools.partial(send_frames, self._socket)
        self.close = self._socket.close

    def receive(self) -> Frames | None:
        try:
            return receive_frames(self._socket)
        except zmq.Again:
            return None


class Heartbeat:
    """Repeats a message from a thread and a socket of its own, however busy the loop is."""

    def __init__(
        self, address: Address, keys: Keys | None, message: bytes, interval: float
    ) -> None:
        self._stopped = threading.Event()
        start_thread("alive", self._beat, address, keys, message, interval)

    def close(self) -> None:
        self._stopped.set()

    def _beat(self, address: Address, keys: Keys | None, message: bytes, interval: float) -> None:
        while not (found := resolved(address)):
            if self._stopped.wait(interval):
                return
        with open_client(zmq.DEALER, keys, sndhwm=4) as opened:
            connect(opened, found)
            while not self._stopped.wait(interval):
                with contextlib.suppress(zmq.Again):
                    opened.send(message, _NOW)
