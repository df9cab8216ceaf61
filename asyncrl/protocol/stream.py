"""Messages on one connection: small ones share a bundle, and large ones travel in pieces.

Each send wakes three threads, which costs more than a small message's own work. Pieces let
other messages pass a large one.
"""

from collections import deque
from collections.abc import Callable, Iterator

import msgpack
import numpy as np

from asyncrl.errors import RequestError
from asyncrl.nests.codec import Frame, Frames, decode, encode, frame_bytes, unpack
from asyncrl.protocol.messages import Header

PIECE_BYTES = 4 << 20
_PIECES_IN_FLIGHT = 2  # one is copied out while the next travels
_BUNDLE_BYTES = 128 << 10
_BUNDLE, _START, _PIECE, _MORE = (Header(k).pack() for k in ("bundle", "start", "piece", "more"))


class Stream:
    """Both directions of one connection. Large messages travel one at a time, in order."""

    def __init__(
        self,
        transmit: Callable[[Frames], object],
        defer: Callable[[Callable[[], None]], object],
        max_bytes: float,
    ) -> None:
        """`defer` runs a function once the sender has had the chance to send more."""
        self._transmit = transmit
        self._defer = defer
        self._max_bytes = max_bytes
        self._bundle: list[Frames] = []
        self._bundle_bytes = 0
        self._outgoing: deque[Iterator[Frames]] = deque()
        self._in_flight = 0
        self._incoming: Frames = []
        self._unfilled: deque[memoryview] = deque()

    def send(self, message: Frames, *, urgent: bool = True, overtake: bool = True) -> None:
        size = frame_bytes(message)
        large = size > PIECE_BYTES or (self._outgoing and not overtake)
        if large or urgent or size + self._bundle_bytes > _BUNDLE_BYTES:
            self.flush()
        if large:
            self._outgoing.append(_pieces(message))
            self._pump()
        elif urgent or size > _BUNDLE_BYTES:
            self._transmit(message)
        else:
            if not self._bundle:
                self._defer(self.flush)
            self._bundle.append(message)
            self._bundle_bytes += size

    def flush(self) -> None:
        if self._bundle:
            bundle, self._bundle, self._bundle_bytes = self._bundle, [], 0
            self._transmit([_BUNDLE, msgpack.packb(bundle)] if bundle[1:] else bundle[0])

    def receive(self, frames: Frames) -> list[Frames]:
        """Take what arrived, and return the messages that it completes."""
        header = bytes(frames[0]) if len(frames[0]) < 32 else b""
        if header == _BUNDLE:
            return _unbundle(frames[-1])
        if header == _MORE:
            self._in_flight = max(0, self._in_flight - 1)
            self._pump()
            return []
        if header == _START:
            self._start(decode(frames[1:]))
        elif header == _PIECE:
            self._fill(frames[1:])
        else:
            return [frames]
        self._transmit([_MORE])
        if self._unfilled:
            return []
        message, self._incoming = self._incoming, []
        return [message] if message else []

    def _pump(self) -> None:
        while self._outgoing and self._in_flight < _PIECES_IN_FLIGHT:
            if (piece := next(self._outgoing[0], None)) is None:
                self._outgoing.popleft()
            else:
                self._in_flight += 1
                self._transmit(piece)

    def _start(self, sizes: object) -> None:
        if not isinstance(sizes, list) or not all(type(n) is int and n > 0 for n in sizes):
            raise RequestError("a large message must start with the sizes of its frames")
        if sum(sizes) > self._max_bytes:
            raise RequestError(f"a message of {sum(sizes):,} bytes is over every limit")
        # Untouched pages take no memory, so this grows only as the pieces arrive.
        buffers = [np.empty(size, np.uint8).data for size in sizes]
        self._incoming, self._unfilled = list(buffers), deque(buffers)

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
        messages = unpack(frame)
        if all(type(m) is list and m and all(type(f) is bytes for f in m) for m in messages):
            return list(messages)
    except (ValueError, TypeError, LookupError):
        pass
    raise RequestError("a bundle must be a list of messages")


def _pieces(message: Frames) -> Iterator[Frames]:
    yield [_START, *encode([len(frame) for frame in message])]
    piece: Frames = [_PIECE]
    room = PIECE_BYTES
    for frame in message:
        rest = memoryview(frame)
        while rest:
            chunk, rest = rest[:room], rest[room:]
            piece.append(chunk)
            room -= len(chunk)
            if not room:
                yield piece
                piece, room = [_PIECE], PIECE_BYTES
    if len(piece) > 1:
        yield piece
