"""The frames of `codec.encode`, with the first one in pieces.

`encode` builds its first frame in one call, which needs two copies of every small array, and lets
no other thread run. That is too much for a nest with a million items. Pieces can be written out,
or joined, as they come.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import msgpack
import numpy as np

from asyncrl.nests.codec import Frame, Frames, encode, pack
from asyncrl.nests.nest import Nest

_TUPLE_TAG = pack(())[1:]


@dataclass(frozen=True)
class Encoded:
    """A nest that is already encoded as these frames."""

    frames: Frames


@dataclass(frozen=True)
class ByteArrays:
    """Items of bytes, which are encoded as a list of uint8 arrays."""

    items: list[bytes]


def encode_in_pieces(nest: Nest, depth: int) -> Encoded:
    """Like `encode` without `copy`."""
    first = bytearray()
    arrays: Frames = []
    for piece in pieces(nest, arrays, depth):
        first += piece
    return Encoded([memoryview(first), *arrays])


def pieces(nest: Nest, arrays: Frames, depth: int) -> Iterator[Frame]:
    """Take `depth` levels of containers apart. The later frames are appended to `arrays`."""
    kind = type(nest)
    if kind is ByteArrays:
        yield from _byte_arrays(nest.items, arrays)
    elif depth and kind is dict:
        yield msgpack.Packer().pack_map_header(len(nest))
        for key, item in nest.items():
            yield pack(key)
            yield from pieces(item, arrays, depth - 1)
    elif depth and kind in (list, tuple):
        tags = [_TUPLE_TAG] if kind is tuple else []
        yield msgpack.Packer().pack_array_header(len(tags) + len(nest))
        yield from tags
        for item in nest:
            yield from pieces(item, arrays, depth - 1)
    else:
        first, *rest = nest.frames if kind is Encoded else encode(nest, copy=False)
        arrays.extend(rest)
        yield first


def _byte_arrays(items: list[bytes], arrays: Frames) -> Iterator[Frame]:
    yield msgpack.Packer().pack_array_header(len(items))
    for item in items:
        head, has_own_frame = _head(len(item))
        yield head
        if has_own_frame:
            arrays.append(item)
        else:
            yield item


@lru_cache(maxsize=4096)
def _head(size: int) -> tuple[Frame, bool]:
    """The encoding before a uint8 array's bytes, and whether the bytes get a frame of their own."""
    first, *rest = encode(np.empty(size, np.uint8), copy=False)
    return (first, True) if rest else (first[: len(first) - size], False)
