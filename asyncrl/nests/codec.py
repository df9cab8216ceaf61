"""Nests as frames: one of msgpack, then one for each large array.

Encoding first *lowers* a nest to values that msgpack knows, and decoding *lifts* them back. A value
that msgpack has no type for, such as a tuple or an array, becomes a list whose first item is a tag.
A tag is an empty extension value. A large array leaves only its dtype and shape in that list, and
its bytes follow as a frame of their own.

A named tuple has a tuple's tag, with its label as the tag's data. So a reader that ignores labels
gets a plain tuple.
"""

import math
import re
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import msgpack
import numpy as np

from asyncrl.errors import RequestError
from asyncrl.nests.named import stand_in_for
from asyncrl.nests.nest import (
    CONTAINERS,
    MAX_DEPTH,
    RAW_KINDS,
    Array,
    Nest,
    plain,
    text_array,
    too_deep,
)

Frame: TypeAlias = bytes | memoryview
Frames: TypeAlias = list[Frame]

ANY_COUNT = sys.maxsize

_OWN_FRAME_BYTES = 16 << 10  # below this, a frame costs more than a copy
_TRUSTED_BYTES = 1024
_EMPTY_TEXT_ROWS = 4096  # They take no bytes to send, and rows of text are handled one by one.
_TAGS = {code: msgpack.ExtType(code, b"") for code in range(1, 7)}
_TUPLE, _ARRAY, _SCALAR, _TEXTS, _BIG_INTEGER, _COMPLEX = _TAGS.values()
_NATIVE = frozenset({type(None), bool, float, bytes})
_FLAT = _NATIVE | {int, str}
_DTYPE = re.compile(rf"[<>|][{RAW_KINDS}][1-9]\d*(\[([1-9]\d*)?[a-zA-Z]+\])?")


def encode(nest: Nest, *, copy: bool = True) -> Frames:
    """Encode a nest. Without `copy`, its arrays must not change until the frames are dropped."""
    arrays: Frames = []
    return [msgpack.packb(_lower(nest, arrays, copy, MAX_DEPTH)), *arrays]


def pack(nest: Nest, depth: int = MAX_DEPTH) -> bytes:
    """Encode a nest as a single frame."""
    return msgpack.packb(_lower(nest, None, True, depth))


def to_bytes(nest: Nest) -> bytes:
    """A nest as one leaf, so that nests of different shapes fit one column of an array."""
    return pack(nest)


def from_bytes(packed: bytes) -> Nest:
    return decode([packed])


def _lower(value: Any, arrays: Frames | None, copy: bool, depth: int) -> Any:
    kind = type(value)
    if kind is not tuple and kind is not list:
        if kind in _NATIVE or (kind is int and 0 <= value < 1 << 64):
            return value
        value = plain(value)
        kind = type(value)
        if kind is np.ndarray:
            return _lower_array(value, arrays, copy)
    if issubclass(kind, CONTAINERS):
        if depth == 0:
            raise too_deep()
        if kind is dict:
            return {key: _lower(item, arrays, copy, depth - 1) for key, item in value.items()}
        items = [] if kind is list else [_TUPLE if kind is tuple else _named_tag(value._label)]
        for item in value:  # A call for each leaf would be most of a small message's cost.
            kind = type(item)
            native = kind in _NATIVE or (kind is int and 0 <= item < 1 << 64)
            if not (native or (kind is str and item.isascii())):
                item = _lower(item, arrays, copy, depth - 1)
            items.append(item)
        return items
    if kind is int and not -(1 << 63) <= value < 1 << 64:
        return [_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)]
    if kind is complex:
        return [_COMPLEX, value.real, value.imag]
    if isinstance(value, np.generic):
        return [_SCALAR, value.dtype.str, value.tobytes()]
    return value


@lru_cache(maxsize=1024)
def _named_tag(label: str) -> Any:
    return msgpack.ExtType(_TUPLE.code, label.encode())


def _lower_array(array: Array, arrays: Frames | None, copy: bool) -> list[Any]:
    if array.dtype.hasobject:
        return [_TEXTS, array.shape, list(array.flat)]
    if arrays is None or array.nbytes < _OWN_FRAME_BYTES:
        return [_ARRAY, array.dtype.str, array.shape, array.tobytes()]
    packed = array.copy() if copy else np.ascontiguousarray(array)
    arrays.append(packed.reshape(-1).view(np.uint8).data)
    return [_ARRAY, array.dtype.str, array.shape, None]


def decode(
    frames: Sequence[Frame], depth: int = MAX_DEPTH, writable: bool = True, objects: int = ANY_COUNT
) -> Nest:
    """Decode frames into a nest. A large array uses its frame's memory, if that is writable."""
    try:
        tree = unpack(frames[0], objects)
        return _lift(tree, iter(frames[1:]), depth, writable)
    except (ValueError, TypeError, LookupError, OverflowError, StopIteration) as error:
        raise RequestError(f"the message is malformed: {type(error).__name__}: {error}") from None


def unpack(frame: Frame, objects: int = ANY_COUNT) -> Any:
    """Raises ValueError, TypeError or LookupError unless the frame is one msgpack value.

    It is refused if its lists and maps have more than `objects` items in all.
    """
    if len(frame) > _TRUSTED_BYTES:
        # msgpack allocates a list as soon as it reads its length, before it has seen any item.
        walker = msgpack.Unpacker(read_size=len(frame), max_buffer_size=len(frame))
        walker.feed(frame)
        try:
            walker.skip()
        except msgpack.OutOfData:
            raise ValueError("it is shorter than it claims") from None
    if len(frame) > objects:  # Each takes a byte at least.
        return _unpack_counting(frame, objects)
    return msgpack.unpackb(frame, strict_map_key=False, ext_hook=_tag)


def _unpack_counting(frame: Frame, objects: int) -> Any:
    too_many = RequestError(
        f"a request has more values than the limit objects allows ({objects:,}); "
        "stack small arrays and numbers into large arrays, or raise that limit"
    )
    left = objects

    def counted(container: Any) -> Any:
        nonlocal left
        left -= len(container)
        if left < 0:
            raise too_many
        return container

    bounds: dict[str, Any] = {"max_array_len": objects, "max_map_len": objects}
    hooks: dict[str, Any] = {"ext_hook": _tag, "list_hook": counted, "object_hook": counted}
    try:
        return msgpack.unpackb(frame, strict_map_key=False, **bounds, **hooks)
    except ValueError as error:
        raise too_many if "exceeds max_" in str(error) else error from None


def _tag(code: int, data: bytes) -> Any:
    return msgpack.ExtType(code, data) if data and code == _TUPLE.code else _TAGS[code]


def _lift(value: Any, arrays: Iterator[Frame], depth: int, writable: bool) -> Nest:
    kind = type(value)
    if kind is not list and kind is not dict:
        if kind is msgpack.ExtType or kind is msgpack.Timestamp:
            raise ValueError("an extension value is out of place")
        return value
    tag = value[0] if kind is list and value and type(value[0]) is msgpack.ExtType else None
    if tag is not None and tag.code != _TUPLE.code:
        return _lift_leaf(tag, value[1:], arrays, writable)
    if depth == 0:
        raise too_deep()
    if kind is dict:
        pairs = plain(value).items() if value else ()
        return {key: _lift(item, arrays, depth - 1, writable) for key, item in pairs}
    items = [
        item if type(item) in _FLAT else _lift(item, arrays, depth - 1, writable)
        for item in (value if tag is None else value[1:])
    ]
    if tag is None:
        return items
    return tuple(items) if tag is _TUPLE else stand_in_for(tag.data.decode())._make(items)


def _lift_leaf(tag: Any, fields: list[Any], arrays: Iterator[Frame], writable: bool) -> Any:
    if tag is _ARRAY:
        dtype, shape, data = fields
        array = _view(next(arrays) if data is None else data, dtype, shape)
        usable = not writable or (data is None and array.flags.behaved)
        return array if usable else array.copy()
    if tag is _SCALAR:
        dtype, data = fields
        return _view(data, dtype, [1])[0]
    if tag is _TEXTS:
        shape, texts = fields
        if type(texts) is not list or not all(type(text) in (str, bytes) for text in texts):
            raise ValueError("a text array holds something else")
        array = text_array(texts).reshape(shape)
        if not texts and math.prod(array.shape[: array.shape.index(0)]) > _EMPTY_TEXT_ROWS:
            raise ValueError(f"too many rows of text hold nothing: the shape is {array.shape}")
        return array
    if tag is _BIG_INTEGER:
        return int.from_bytes(fields[0], "little", signed=True)
    return complex(*fields)


def _view(data: Frame, dtype: str, shape: list[int]) -> Array:
    array = np.frombuffer(data, dtype_named(dtype))
    # NumPy would make corrupt strings of such characters.
    if dtype[1] == "U" and np.frombuffer(data, f"{dtype[0]}u4").max(initial=0) > sys.maxunicode:
        raise ValueError("an array of strings has a character beyond Unicode")
    return array.reshape(shape)


@lru_cache(maxsize=256)
def dtype_named(name: str) -> np.dtype[Any]:
    if not _DTYPE.fullmatch(name):
        raise ValueError(f"unknown dtype {name[:40]!r}")
    return np.dtype(name)


def frame_bytes(frames: Sequence[Frame]) -> int:
    return sum(map(len, frames))
