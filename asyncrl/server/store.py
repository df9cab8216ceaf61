"""The shared store's requests. Each runs between two turns of the loop, so each is atomic."""

import asyncio
import sys
from collections.abc import Mapping

import numpy as np

from asyncrl.errors import RequestError
from asyncrl.nests.nest import Array, Nest
from asyncrl.protocol.bodies import StoreIncrement, StoreWait
from asyncrl.protocol.server_session import Request
from asyncrl.protocol.stats import StoreStats
from asyncrl.server.store_waits import Waits, is_met, is_number

_ENTRY_BYTES = 192  # a key's size, and its places in tables that may be a third full


class Store:
    def __init__(self, max_bytes: int) -> None:
        self.values: dict[str, Nest] = {}
        """Values are replaced and never changed in place, so a shallow copy is a snapshot."""
        self._sizes: dict[str, int] = {}
        self._bytes = 0
        self._max_bytes = max_bytes
        self._waits: dict[str, Waits[asyncio.Future[Nest]]] = {}

    def stats(self) -> StoreStats:
        return StoreStats(keys=len(self.values), bytes=self._bytes)

    def set_all(self, changes: Mapping[str, Nest], *, limited: bool = True) -> None:
        """Set every key, or none. Restoring a checkpoint is not `limited` by `store_bytes`."""
        for key in changes:
            _check_key(key)
        sizes = {key: _ENTRY_BYTES + footprint(key) + footprint(changes[key]) for key in changes}
        total = self._bytes + sum(size - self._sizes.get(key, 0) for key, size in sizes.items())
        if limited and total > max(self._max_bytes, self._bytes):
            raise RequestError(
                f"the store is full: {total:,} bytes would be over the limit store_bytes "
                f"({self._max_bytes:,})"
            )
        self.values.update(changes)
        self._sizes.update(sizes)
        self._bytes = total
        for key in changes:
            self._answer_waits(key)

    def get(self, request: Request) -> dict[str, Nest]:
        """The values of the keys that exist."""
        keys = request.read(list)
        for key in keys:
            _check_key(key)
        return {key: self.values[key] for key in keys if key in self.values}

    def update(self, request: Request) -> None:
        self.set_all(request.read(dict))

    def increment(self, request: Request) -> Nest:
        body = request.read(StoreIncrement)
        key = body.key
        _check_key(key)
        current = self.values.get(key, 0)
        for what, value in (("the amount", body.amount), ("its value", current)):
            if not is_number(value):
                raise RequestError(
                    f"cannot increment {key!r}: {what} is a {type(value).__name__}, not a number"
                )
        try:
            total = current + body.amount
        except OverflowError as error:
            raise RequestError(f"cannot increment {key!r}: {error}") from None
        self.set_all({key: total})
        return total

    def delete(self, request: Request) -> None:
        _check_key(request.body)
        self.values.pop(request.body, None)
        self._bytes -= self._sizes.pop(request.body, 0)

    def wait(self, request: Request) -> asyncio.Future[Nest]:
        body = request.read(StoreWait)
        key = body.key
        condition = body.condition
        _check_key(key)
        if not is_number(condition.get("at_least", 0)):
            raise RequestError(f"at_least must be a number, not {condition['at_least']!r}")

        def leave(_: object) -> None:
            if (waits := self._waits.get(key)) is not None:
                waits.discard(future)
                if not waits:
                    del self._waits[key]

        future = asyncio.get_running_loop().create_future()
        if key in self.values and is_met(condition, self.values[key]):
            future.set_result(self.values[key])
        else:
            self._waits.setdefault(key, Waits()).add(future, condition)
            future.add_done_callback(leave)
        return future

    def _answer_waits(self, key: str) -> None:
        if key in self._waits:
            for future in self._waits[key].pop_met(self.values[key]):
                if not future.done():
                    future.set_result(self.values[key])


def _check_key(key: object) -> None:
    if not isinstance(key, str):
        raise RequestError(f"store keys are strings, not {key!r}")


# The memory that a value takes, with Python's and NumPy's own objects

_ALIGNMENT = 16
_SMALL_BYTES = 512  # Python's allocator leaves larger blocks to malloc, which adds a header.
_MAPPED_BYTES = 128 << 10  # From here, malloc may give whole pages.
_PAGE_BYTES = 4096
_VIEW_BYTES = 1024  # the objects between an array and the frame that it came in
_SHARED_BUFFER_BYTES = 8192  # ZeroMQ leaves smaller frames in a buffer of this size.


def footprint(nest: Nest) -> int:
    """The bytes that a nest takes. A string that is used in several places counts each time."""
    kind = type(nest)
    if nest is None or kind is bool or (kind is int and -5 <= nest <= 256):
        return 0  # Python has one of each.
    if kind is np.ndarray:
        return _array_footprint(nest)
    size = _allocated(sys.getsizeof(nest))
    if kind is dict:
        size += sum(map(footprint, nest.values()))
    if kind is dict or kind is tuple or kind is list:
        size += sum(map(footprint, nest))
    if kind is str and not nest.isascii():
        size += _allocated(len(nest.encode(errors="replace")))  # kept once it has been sent
    return size


def _array_footprint(array: Array) -> int:
    shape_and_strides = _ALIGNMENT * (array.ndim + 1)
    size = _allocated(np.ndarray.__basicsize__) + shape_and_strides
    if array.dtype.hasobject:
        return 2 * size + _allocated(array.nbytes) + sum(map(footprint, array.flat))
    if array.flags.owndata:
        return size + _allocated(array.nbytes + _ALIGNMENT)
    return size + _VIEW_BYTES + _allocated(max(array.nbytes, _SHARED_BUFFER_BYTES))


def _allocated(size: int) -> int:
    if size > _SMALL_BYTES:
        size += _PAGE_BYTES if size >= _MAPPED_BYTES else _ALIGNMENT
    return size + -size % _ALIGNMENT
