"""`state.msgpack`: the store and the replays, written and read without a second copy of either.

The file has the sizes of the state's frames, and then each frame in *chunks*, which are msgpack
binaries. The first frame holds everything but the large arrays, including every small item of a
ragged replay. It can be huge, so it is never in memory whole.

A replay's `packed` items are uint8 arrays in the file. In memory they are bytes, which is how a
replay keeps them.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import msgpack
import numpy as np

from asyncrl.nests.codec import Frame, Frames, decode, encode
from asyncrl.nests.nest import Nest
from asyncrl.nests.pieces import ByteArrays, Encoded, pieces

_CHUNK_BYTES = 16 << 20  # Every chunk of a frame but the last has exactly this size.
_READ_BYTES = 256 << 10
_BINARY_32 = b"\xc6"
_LENGTH_BYTES = {b"\xc4": 1, b"\xc5": 2, _BINARY_32: 4}  # by the first byte of a msgpack binary
_DEPTH = 3  # the state, its replays, and one replay


def write_state(store: dict[str, Nest], replays: dict[str, Nest], file: BinaryIO) -> None:
    state = {
        "store": Encoded(encode(store, copy=False)),
        "replays": {name: _with_byte_arrays(replay) for name, replay in replays.items()},
    }
    arrays: Frames = []
    size = sum(map(len, pieces(state, arrays, _DEPTH)))
    file.write(msgpack.packb([size, *map(len, arrays)]))
    _write_frame(pieces(state, [], _DEPTH), size, file)
    for array in arrays:
        _write_frame([array], len(array), file)


def read_state(file: BinaryIO) -> dict[str, Any]:
    first, *others = _read_sizes(file)
    reader = _TreeReader(_FrameReader(file, first))
    tree = msgpack.packb(reader.read())
    state = decode([tree, *(_FrameReader(file, size).read_all() for size in others)])
    for name, items in reader.packed.items():
        state["replays"][name]["packed"] = list(_merged(items, state["replays"][name]["packed"]))
    return state


def _with_byte_arrays(replay: Nest) -> Nest:
    match replay:
        case {"packed": [bytes(), *_]}:
            return replay | {"packed": ByteArrays(replay["packed"])}
    return replay


def _write_frame(parts: Iterable[Frame], size: int, file: BinaryIO) -> None:
    room = 0  # in the chunk that is being written
    for part in parts:
        while len(part) > room:
            file.write(memoryview(part)[:room])
            part = memoryview(part)[room:]
            room = min(size, _CHUNK_BYTES)
            size -= room
            file.write(_BINARY_32 + struct.pack(">I", room))
        room -= file.write(part)


def _read_sizes(file: BinaryIO) -> list[int]:
    values = msgpack.Unpacker(file, max_buffer_size=4 * _CHUNK_BYTES)
    sizes = values.unpack()
    if sum(map(abs, sizes)) > os.fstat(file.fileno()).st_size:
        raise ValueError("its frames are larger than the file")
    file.seek(values.tell())
    return sizes


class _FrameReader:
    """Reads the next frame of a file, across its chunks."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.size = size
        self._file = file
        self._left = size
        self._left_in_chunk = 0

    def read(self, most: int) -> bytes:
        if self._left and not self._left_in_chunk:
            width = _LENGTH_BYTES[self._file.read(1)]
            self._left_in_chunk = int.from_bytes(self._file.read(width))
        data = self._file.read(min(most, self._left, self._left_in_chunk))
        if self._left and not data:
            raise ValueError("a frame is shorter than it claims")
        self._left -= len(data)
        self._left_in_chunk -= len(data)
        return data

    def read_all(self) -> Frame:
        frame = np.empty(self.size, np.uint8).data
        done = 0
        while data := self.read(_READ_BYTES):
            frame[done : done + len(data)] = data
            done += len(data)
        return frame


class _TreeReader:
    """Reads the first frame, and sets the small items of each replay's `packed` aside."""

    def __init__(self, frame: _FrameReader) -> None:
        self.packed: dict[str, list[bytes | None]] = {}
        """Each replay's small items. None marks a large item, which stays in the tree."""
        self._values = msgpack.Unpacker(
            frame,
            read_size=_READ_BYTES,
            max_buffer_size=frame.size + _READ_BYTES,
            strict_map_key=False,
        )

    def read(self, *path: str) -> Any:
        """The next value, which lies under these keys."""
        match path:
            case () | ("replays",) | ("replays", _):
                count = self._values.read_map_header()
                keys = (self._values.unpack() for _ in range(count))
                return {key: self.read(*path, key) for key in keys}
            case ("replays", name, "packed"):
                return self._read_packed(name)
        return self._values.unpack()

    def _read_packed(self, name: str) -> list[Any]:
        items = self.packed[name] = []
        large = []
        for _ in range(self._values.read_array_header()):
            array = self._values.unpack()
            _tag, _dtype, _shape, data = array
            items.append(data)
            if data is None:
                large.append(array)
        return large


def _merged(items: list[bytes | None], large: list[Any]) -> Iterator[bytes]:
    """Yield the items in order.

    It empties `large` as it goes, so that only one item at a time is in memory twice.
    """
    large.reverse()
    for item in items:
        yield large.pop().tobytes() if item is None else item
