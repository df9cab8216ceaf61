"""Messages on one connection: small ones share a bundle, and large ones travel in pieces.

Each send wakes three threads, which costs more than a small message's own work. So small messages
that are not urgent wait until the end of the loop's turn, and leave together as one *bundle*.

A large message leaves as a `start`, which has the sizes of its frames, and then as *pieces*. The
receiver answers each of these with `more`, and only two may be unanswered. That bounds the bytes on
the wire, and lets a ping pass. Later messages wait behind the large one, so all arrive in order.

If the receiver has no memory for a large message, it keeps only the head, to know which request to
fail.
"""

import mmap
from collections import deque
from collections.abc import Callable, Iterator

import msgpack
import numpy as np

from asyncrl.errors import RequestError
from asyncrl.nests.codec import Frame, Frames, decode, encode, frame_bytes, unpack
from asyncrl.protocol.limits import MOST_OBJECTS
from asyncrl.protocol.messages import Header

PIECE_BYTES = 4 << 20
_PIECES_IN_FLIGHT = 2  # one is copied out while the next travels
_SPARE_BYTES = 32 << 20  # to receive pieces in: ZeroMQ drops a connection whose frame finds no room
_BUNDLE_BYTES = 128 << 10
_BUNDLE, _START, _PIECE, _MORE = (Header(k).pack() for k in ("bundle", "start", "piece", "more"))


class Dropped(Exception):
    """There was no memory for a large message. The stream can still be used."""

    def __init__(self, head: Frame, size: int) -> None:
        self.head = head
        """The start of its first frame."""
        self.size = size


def no_memory(who: str, what: str) -> str:
    return f"{who} has no memory for {what}; send less at once, or give it more"


class Stream:
    """Both directions of one connection."""

    def __init__(
        self,
        transmit: Callable[[Frames], object],
        defer: Callable[[Callable[[], None]], object],
        max_bytes: float,
    ) -> None:
        """`transmit` sends frames: `Watched.send` in a client, `Frontend.send` in a server.

        `defer` runs a function once the sender has had the chance to send more.
        """
        self._transmit = transmit
        self._defer = defer
        self._max_bytes = max_bytes
        self._bundle: list[Frames] = []
        self._bundle_bytes = 0
        self._outgoing: deque[Iterator[Frames]] = deque()
        self._in_flight = 0
        self._incoming: Frames = []
        self._unfilled: deque[memoryview] = deque()
        self._dropping: Dropped | None = None
        self._bytes_to_drop = 0

    def send(self, message: Frames, *, urgent: bool = True) -> None:
        """Send a message. Unless it is `urgent`, it waits for others to share a bundle with."""
        size = frame_bytes(message)
        if urgent or size + self._bundle_bytes > _BUNDLE_BYTES:
            self.flush()
        if size > PIECE_BYTES:
            self._outgoing.append(_pieces([len(frame) for frame in message], message))
            self._send_queued()
        elif urgent or size > _BUNDLE_BYTES:
            self._send_in_order(message)
        else:
            self._bundle.append(message)
            self._bundle_bytes += size
            if len(self._bundle) == 1:
                self._defer(self.flush)

    def send_frame(self, frame: bytes) -> None:
        """A quicker `send`, for a message of one frame."""
        if self._bundle or self._outgoing or len(frame) > PIECE_BYTES:
            self.send([frame])
        else:
            self._transmit([frame])

    def send_chunks(self, chunks: Frames) -> None:
        """Send a large message of one frame, without first joining its chunks."""
        self.flush()
        self._outgoing.append(_pieces([frame_bytes(chunks)], chunks))
        self._send_queued()

    def send_ahead(self, message: Frames) -> None:
        """Send a message ahead of any large one that is under way. It is for pings and the like."""
        self.flush()
        self._transmit(message)

    def is_backed_up(self) -> bool:
        """Whether `send_ahead` could pass a message that was sent before it."""
        return bool(self._outgoing)

    def flush(self) -> None:
        if self._bundle:
            messages = self._bundle
            self._bundle = []
            self._bundle_bytes = 0
            if len(messages) > 1:
                self._send_in_order([_BUNDLE, msgpack.packb(messages)])
            else:
                self._send_in_order(messages[0])

    def clear(self) -> None:
        """Free the large messages of a connection that has ended."""
        self._outgoing.clear()
        self._incoming = []
        self._unfilled.clear()

    def receive(self, frames: Frames) -> list[Frames]:
        """Take what arrived, and return the messages that it completes. May raise `Dropped`."""
        if len(frames[0]) >= 32:  # longer than any of the stream's own headers
            return [frames]
        header = bytes(frames[0])
        if header == _BUNDLE:
            return _unbundle(frames[-1])
        if header == _MORE:
            self._in_flight = max(0, self._in_flight - 1)
            self._send_queued()
            return []
        if header == _START:
            self._start(decode(frames[1:], objects=MOST_OBJECTS))
        elif header == _PIECE and self._dropping:
            self._drop(self._dropping, frames[1:])
        elif header == _PIECE:
            self._fill(frames[1:])
        else:
            return [frames]
        self._transmit([_MORE])
        if (dropped := self._dropping) and self._bytes_to_drop <= 0:
            self._dropping = None
            raise dropped
        if self._unfilled:
            return []
        message = self._incoming
        self._incoming = []
        return [message] if message else []

    def _send_in_order(self, message: Frames) -> None:
        if self._outgoing:
            self._outgoing.append(iter([message]))
        else:
            self._transmit(message)

    def _send_queued(self) -> None:
        while self._outgoing and self._in_flight < _PIECES_IN_FLIGHT:
            if (frames := next(self._outgoing[0], None)) is None:
                self._outgoing.popleft()
                continue
            if frames[0] is _START or frames[0] is _PIECE:
                self._in_flight += 1
            self._transmit(frames)

    def _start(self, sizes: object) -> None:
        if not isinstance(sizes, list) or not all(type(n) is int and n > 0 for n in sizes):
            raise RequestError("a large message must start with the sizes of its frames")
        if sum(sizes) > self._max_bytes:
            raise RequestError(f"a message of {sum(sizes):,} bytes is over every limit")
        self._dropping = None
        # Untouched pages take no memory, so this grows only as the pieces arrive.
        try:
            buffers = [np.empty(size, np.uint8).data for size in sizes]
            mmap.mmap(-1, _SPARE_BYTES, mmap.MAP_PRIVATE).close()
        except (MemoryError, OSError):
            buffers = []
            self._dropping = Dropped(b"", sum(sizes))
            self._bytes_to_drop = sum(sizes)
        self._incoming = list(buffers)
        self._unfilled = deque(buffers)

    def _drop(self, dropped: Dropped, chunks: Frames) -> None:
        if chunks and not dropped.head:
            dropped.head = chunks[0]
        self._bytes_to_drop -= frame_bytes(chunks)

    def _fill(self, chunks: Frames) -> None:
        for chunk in chunks:
            if not self._unfilled or len(chunk) > len(self._unfilled[0]):
                raise RequestError("a piece does not fit the message that it belongs to")
            target = self._unfilled.popleft()
            target[: len(chunk)] = chunk
            if len(chunk) < len(target):
                self._unfilled.appendleft(target[len(chunk) :])


def _unbundle(frame: Frame) -> list[Frames]:
    try:
        messages = unpack(frame, MOST_OBJECTS)
        if all(type(m) is list and m and all(type(f) is bytes for f in m) for m in messages):
            return list(messages)
    except (ValueError, TypeError, LookupError):
        pass
    raise RequestError("a bundle must be a list of messages")


def _pieces(sizes: list[int], contents: Frames) -> Iterator[Frames]:
    """The `start` and the pieces of a message. Each of `contents` lies within one frame."""
    yield [_START, *encode(sizes)]
    piece: Frames = [_PIECE]
    room = PIECE_BYTES
    for content in contents:
        rest = memoryview(content)
        while rest:
            chunk = rest[:room]
            rest = rest[room:]
            piece.append(chunk)
            room -= len(chunk)
            if not room:
                yield piece
                piece = [_PIECE]
                room = PIECE_BYTES
    if len(piece) > 1:
        yield piece
