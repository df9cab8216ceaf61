"""The transport between a server and clients in one process.

It has the methods of the ZeroMQ sockets, and no sockets. Listeners are found in a dict, by their
address, and a send schedules the other end's `receive` on that end's loop.
"""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.nests.codec import Frame, Frames
from asyncrl.transport.addresses import Address

_RETRY_SECONDS = 0.01
_listeners: dict[Address, "MemoryListener"] = {}
_identities = itertools.count()


class _End:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.closed = False

    def post(self, function: Callable[..., object], *args: Any) -> bool:
        """Run the function on this end's loop, unless the end has closed by then."""
        if self.closed or self._loop.is_closed():
            return False
        if self._loop is asyncio.get_running_loop():
            self._loop.call_soon(self._run, function, args)
        else:
            self._loop.call_soon_threadsafe(self._run, function, args)
        return True

    def _run(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        if not self.closed:
            function(*args)


class MemoryListener(_End):
    def __init__(
        self,
        address: Address,
        receive: Callable[[Any, Frames], None],
        subscribed: Callable[[bytes], None],
    ) -> None:
        super().__init__()
        if address in _listeners:
            raise ConfigError(f"cannot listen on {address}: Address already in use")
        self.address = self.broadcast = address
        self.receive = receive
        self.subscribed = subscribed
        self.peers: dict[bytes, MemorySocket] = {}
        _listeners[address] = self

    def send(self, identity: bytes, frames: Frames) -> bool:
        peer = self.peers.get(identity)
        return peer is not None and peer.post(peer.receive, _own(frames))

    def announce(self, frames: Frames) -> None:
        for peer in list(self.peers.values()):
            if frames[0] in peer.topics:
                peer.post(peer.receive, frames)

    async def close(self) -> None:
        self.closed = True
        del _listeners[self.address]


class MemorySocket(_End):
    """A client's end, for requests or for announcements."""

    def __init__(
        self,
        address: Address,
        receive: Callable[[Frames], None],
        linked: Callable[[bool], None] = lambda _: None,
    ) -> None:
        super().__init__()
        self.receive = receive
        self.topics: set[bytes] = set()
        self._identity = str(next(_identities)).encode()
        self._listener: MemoryListener | None = None
        self._link(address, linked)

    def send(self, frames: Frames) -> bool:
        listener = self._listener
        return listener is not None and listener.post(
            listener.receive, (listener, self._identity), _own(frames)
        )

    def subscribe(self, topic: bytes) -> None:
        self.topics.add(topic)
        if self._listener:
            self._listener.post(self._listener.subscribed, topic)

    def close(self) -> None:
        self.closed = True
        if self._listener:
            self._listener.peers.pop(self._identity, None)

    def _link(self, address: Address, linked: Callable[[bool], None]) -> None:
        self._listener = _listeners.get(address)
        if self._listener:
            self._listener.peers[self._identity] = self
            self.post(linked, True)
        else:
            self._loop.call_later(_RETRY_SECONDS, self._run, self._link, (address, linked))


def _own(frames: Frames) -> Frames:
    """Copy the frames that are writable.

    The receiver may write to them, so they must not be the sender's memory.
    """
    return [memoryview(frame if _is_fixed(frame) else bytearray(frame)) for frame in frames]


def _is_fixed(frame: Frame) -> bool:
    return isinstance(frame, bytes) or frame.readonly
