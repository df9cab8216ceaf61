"""The memory in which a client puts large rows, for a server on the same machine to read.

It is cut into *slabs*, and rows are laid one after another in the current slab. Each row refers to
its slab, and the slab is free again when the last reference goes: when every row in it has been
answered, or dropped without being sent.
"""

import fcntl
import math
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

from asyncrl.protocol.pending import Place
from asyncrl.transport.fd_passing import SUPPORTED

MEMORY_BYTES = 64 << 20
"""Only the slabs that have been used take memory."""
_BLOCK_BYTES = 1 << 20


class _Slab:
    """A part of the memory. It takes whole blocks, and marks them in `in_use` while it lives."""

    def __init__(self, memory: memoryview, in_use: bytearray, first: int, count: int) -> None:
        self.memory = memory
        self._in_use = in_use
        self._blocks = slice(first, first + count)
        self._zeros = bytes(count)
        in_use[self._blocks] = b"\1" * count

    def __del__(self) -> None:
        self._in_use[self._blocks] = self._zeros


class SharedMemory:
    def __init__(self) -> None:
        self.descriptor = os.memfd_create("asyncrl-rows", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, MEMORY_BYTES)
        seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, seals)
        self._map = mmap.mmap(self.descriptor, MEMORY_BYTES)
        self.memory = memoryview(self._map)
        self._in_use = bytearray(MEMORY_BYTES // _BLOCK_BYTES)
        self._claimed = 0
        """How many bytes from the start the system has supplied pages for."""
        self._slab: _Slab | None = None
        self._next = self._end = 0

    def reserve(self, size: int) -> Place | None:
        """Reserve `size` bytes. Returns None if there is no room, and the socket must be used."""
        if self._next + size > self._end and not self._change_slab(size):
            return None
        self._next += size
        return self._slab, self._next - size, size

    def write(self, cells: Sequence[Any], size: int) -> Place | None:
        """Copy in one row, whose `cells` are bytes or contiguous arrays, of `size` bytes in all."""
        if place := self.reserve(size):
            _, offset, _ = place
            self._map.seek(offset)
            for cell in cells:
                self._map.write(cell)
        return place

    def _change_slab(self, least: int) -> bool:
        self._slab = None
        self._next = 0
        self._end = 0
        count = math.ceil(least / _BLOCK_BYTES)
        first = self._in_use.find(bytes(count))
        end = (first + count) * _BLOCK_BYTES
        if first < 0 or not self._claim_up_to(end):
            return False
        self._slab = _Slab(self.memory, self._in_use, first, count)
        self._next = first * _BLOCK_BYTES
        self._end = end
        return True

    def _claim_up_to(self, end: int) -> bool:
        """Have the system supply pages now.

        A write to a page that it cannot supply kills the process.
        """
        if end > self._claimed:
            try:
                os.posix_fallocate(self.descriptor, self._claimed, end - self._claimed)
            except OSError:
                return False
            self._claimed = end
        return True


def open_shared_memory() -> SharedMemory | None:
    """New shared memory, or None if the system does not allow it."""
    try:
        return SharedMemory() if SUPPORTED else None
    except OSError:
        return None
