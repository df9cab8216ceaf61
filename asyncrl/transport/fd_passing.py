"""Handing shared memory from a client to a server on the same machine.

The memory is a `memfd`, which has no name, so nothing is left behind when both are killed. Its
descriptor goes through the server's *door*: a Unix socket in Linux's abstract namespace, which has
no file either. Each side checks that the other runs as the same user, and the server checks that
the memory is sealed against shrinking, which would crash it as it read.
"""

import asyncio
import contextlib
import fcntl
import mmap
import os
import socket
import uuid
from collections.abc import Callable

from asyncrl.transport.peers import is_our_user

SUPPORTED = hasattr(os, "memfd_create") and hasattr(socket, "SO_PEERCRED")
_LONGEST_LABEL = 4096
_MOST_BYTES = 1 << 30


class MemoryReceiver:
    """Calls `receive(label, memory)` for each memory that a client hands over. It is read-only."""

    def __init__(self, receive: Callable[[bytes, memoryview], None]) -> None:
        self.name = uuid.uuid4().hex
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._sockets: set[socket.socket] = set()
        with contextlib.ExitStack() as failing:
            listening = failing.enter_context(_new_socket())
            listening.bind(_address(self.name))
            listening.listen(1024)
            self._watch(listening, self._accept)
            failing.pop_all()

    def close(self) -> None:
        for opened in list(self._sockets):
            self._drop(opened)

    def _accept(self, listening: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection, _ = listening.accept()
            if is_our_user(connection):
                self._watch(connection, self._take)
            else:
                connection.close()

    def _take(self, connection: socket.socket) -> None:
        descriptors: list[int] = []
        with contextlib.suppress(OSError, ValueError):
            label, descriptors, _, _ = socket.recv_fds(connection, _LONGEST_LABEL, 1)
            (descriptor,) = descriptors
            sealed = fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
            if sealed and (size := os.fstat(descriptor).st_size) <= _MOST_BYTES:
                self._receive(label, memoryview(mmap.mmap(descriptor, size, prot=mmap.PROT_READ)))
        for descriptor in descriptors:
            os.close(descriptor)
        self._drop(connection)

    def _watch(self, opened: socket.socket, callback: Callable[[socket.socket], None]) -> None:
        self._sockets.add(opened)
        self._loop.add_reader(opened.fileno(), callback, opened)

    def _drop(self, opened: socket.socket) -> None:
        self._sockets.discard(opened)
        self._loop.remove_reader(opened.fileno())
        opened.close()


def open_receiver(receive: Callable[[bytes, memoryview], None]) -> MemoryReceiver | None:
    """A receiver, or None if the system does not allow one. Clients then use the socket."""
    try:
        return MemoryReceiver(receive) if SUPPORTED else None
    except OSError:
        return None


def hand_over(door: str, label: bytes, descriptor: int) -> None:
    """Send a descriptor, without blocking.

    A door on another machine or of another user is ignored.
    """
    with contextlib.suppress(OSError), _new_socket() as connection:
        connection.connect(_address(door))
        if is_our_user(connection):
            socket.send_fds(connection, [label], [descriptor])


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _address(name: str) -> str:
    return f"\0asyncrl-{name}"
