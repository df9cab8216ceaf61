"""The messages between a process and its `Remote`: pickles on a pipe, each after its length.

The large arrays of an answer go through shared memory instead, one after the other from its start.
So a new call may be sent only once the last answer has been read.
"""

import mmap
import os
import pickle
import struct
import tempfile
from typing import Any

_HEADER = struct.Struct("<QI")
"""The bytes that follow, and how many sizes of shared arrays they begin with."""
_READ_BYTES = 1 << 16  # what a pipe holds
_LARGE_BYTES = 4096
_MEMORY_BYTES = 256 << 20  # Only the pages that are written to take room.


def new_memory() -> int:
    """A descriptor to give to `mmap` on both sides."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("asyncrl-env")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, _MEMORY_BYTES)
    return descriptor


def packed(value: Any, memory: mmap.mmap | None = None) -> bytes:
    sizes: list[int] = []

    def stays_in_the_pickle(buffer: pickle.PickleBuffer) -> bool:
        data, start = buffer.raw(), sum(sizes)
        if memory is None or not _LARGE_BYTES <= len(data) <= len(memory) - start:
            return True
        memory[start : start + len(data)] = data
        sizes.append(len(data))
        return False

    body = pickle.dumps(value, protocol=5, buffer_callback=stays_in_the_pickle)
    if sizes:
        body = struct.pack(f"<{len(sizes)}Q", *sizes) + body
    return _HEADER.pack(len(body), len(sizes)) + body


def write(pipe: int, message: bytes) -> None:
    while message := message[os.write(pipe, message) :]:
        pass


class Reader:
    def __init__(self, pipe: int, memory: mmap.mmap | None = None) -> None:
        self._pipe = pipe
        self._memory = memory
        self._unread = bytearray()

    def read(self) -> None:
        """Take what the pipe has. Raises `EOFError` if its writer has gone."""
        data = os.read(self._pipe, _READ_BYTES)
        if not data:
            raise EOFError
        self._unread += data

    def has_message(self) -> bool:
        size = len(self._unread) - _HEADER.size
        return size >= 0 and size >= _HEADER.unpack_from(self._unread)[0]

    def take(self) -> Any:
        """The first message, which has its own copy of each array."""
        size, count = _HEADER.unpack_from(self._unread)
        body = self._unread[_HEADER.size : _HEADER.size + size]
        del self._unread[: _HEADER.size + size]
        if not count:
            return pickle.loads(body)
        assert self._memory is not None
        buffers = []
        start = 0
        with memoryview(self._memory) as memory:
            for length in struct.unpack_from(f"<{count}Q", body):
                buffers.append(bytearray(memory[start : start + length]))
                start += length
        return pickle.loads(body[8 * count :], buffers=buffers)

    def receive(self) -> Any:
        """Wait for the next message, on a pipe that blocks."""
        while not self.has_message():
            self.read()
        return self.take()
