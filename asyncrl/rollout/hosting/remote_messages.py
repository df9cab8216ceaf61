"""The messages between a process and its `Remote`: pickles on a pipe, each after its length.

An answer's large arrays go through shared memory instead. Each answer writes from the start of that
memory, so a new call may be sent only once the last answer has been read.

A message is a head and a body. Most bodies are tuples, such as the arguments of `step` or its
outcome. If a tuple starts with a small array, that array travels as plain bytes, since pickling it
is slow.
"""

import mmap
import os
import pickle
import struct
import tempfile
from typing import Any

import numpy as np

_HEADER = struct.Struct("<QI")
"""The length of the message, and its number of shared arrays, whose sizes come first."""
_FIRST_READ_BYTES = 448  # Python gets so few from its own pools, and most messages fit.
_PIPE_BYTES = 1 << 16
_LARGE_BYTES = 4096
_MEMORY_BYTES = 256 << 20  # Only the pages that are written to take room.

Message = tuple[Any, Any]


def new_memory() -> int:
    """A descriptor to give to `mmap` on both sides."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("asyncrl-env")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, _MEMORY_BYTES)
    return descriptor


class Writer:
    def __init__(self, memory: mmap.mmap | None = None) -> None:
        self._memory = memory
        self._sizes: list[int] = []

    def pack(self, head: Any, body: Any) -> bytes:
        first = body[0] if type(body) is tuple and body else None
        array = None
        if type(first) is np.ndarray and first.nbytes < _LARGE_BYTES and first.dtype.kind in "biuf":
            array = (first.shape, first.dtype.str, first.tobytes())
            body = body[1:]
        sizes = self._sizes = []
        data = pickle.dumps((head, body, array), 5, buffer_callback=self._stays_in_the_pickle)
        if sizes:
            data = struct.pack(f"<{len(sizes)}Q", *sizes) + data
        return _HEADER.pack(len(data), len(sizes)) + data

    def _stays_in_the_pickle(self, buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        start = sum(self._sizes)
        if self._memory is None or not _LARGE_BYTES <= len(data) <= len(self._memory) - start:
            return True
        self._memory[start : start + len(data)] = data
        self._sizes.append(len(data))
        return False


def write(pipe: int, message: bytes) -> None:
    while message := message[os.write(pipe, message) :]:
        pass


class Reader:
    def __init__(self, pipe: int, memory: mmap.mmap | None = None) -> None:
        self._pipe = pipe
        self._memory = memory
        self._unread = bytearray()

    def receive(self) -> Message:
        """The next message, with copies of its arrays. Raises `EOFError` if the writer has gone.

        On a non-blocking pipe it may raise `BlockingIOError`, and can then be called again later.
        """
        while len(self._unread) < _HEADER.size:
            self._unread += self._read(_FIRST_READ_BYTES)
        size, count = _HEADER.unpack_from(self._unread)
        end = _HEADER.size + size
        while len(self._unread) < end:
            self._unread += self._read(_PIPE_BYTES)
        data = self._unread[_HEADER.size : end]
        del self._unread[:end]
        head, body, array = self._unpickle(data, count)
        if array:
            shape, dtype, raw = array
            body = np.ndarray(shape, dtype, bytearray(raw)), *body
        return head, body

    def _read(self, size: int) -> bytes:
        if data := os.read(self._pipe, size):
            return data
        raise EOFError

    def _unpickle(self, data: bytearray, count: int) -> Any:
        if not count:
            return pickle.loads(data)
        assert self._memory is not None
        buffers = []
        start = 0
        with memoryview(self._memory) as memory:
            for length in struct.unpack_from(f"<{count}Q", data):
                buffers.append(bytearray(memory[start : start + length]))
                start += length
        return pickle.loads(data[8 * count :], buffers=buffers)
