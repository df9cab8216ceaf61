"""Sending large messages in pieces, so that small ones can pass between them."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from asyncrl.protocol.codec import Frames, decode, encode, frame_bytes
from asyncrl.protocol.errors import RequestError
from asyncrl.protocol.messages import Header

PIECE_BYTES = 4 << 20
_PIECES_IN_FLIGHT = 2  # one is copied out while the next travels
_START, _PIECE, _MORE = (Header(kind).pack() for kind in ("start", "piece", "more"))


class Stream:
    """Both directions of one connection. Large messages travel one at a time, in order."""

    def __init__(self, transmit: Callable[[Frames], object], max_bytes: float) -> None:
        self._transmit = transmit
        self._max_bytes = max_bytes
        self._outgoing: deque[Iterator[Frames]] = deque()
        self._in_flight = 0
        self._incoming: Frames = []
        self._unfilled: deque[memoryview] = deque()

    def send(self, message: Frames, *, overtake: bool = True) -> None:
        if frame_bytes(message) <= PIECE_BYTES and (overtake or not self._outgoing):
            self._transmit(message)
        else:
            self._outgoing.append(_pieces(message))
            self._pump()

    def receive(self, frames: Frames) -> Frames | None:
        """Take what arrived, and return the message that it completes, if any."""
        header = frames[0]
        if header == _MORE:
            self._in_flight = max(0, self._in_flight - 1)
            self._pump()
            return None
        if header == _START:
            self._start(decode(frames[1:]))
        elif header == _PIECE:
            self._fill(frames[1:])
        else:
            return frames
        self._transmit([_MORE])
        if self._unfilled:
            return None
        message, self._incoming = self._incoming, []
        return message or None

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
