"""Writing to a file, pipe or terminal that may be full, closed or unread.

A thread does the writing. While the output flows, the caller waits for it, so lines keep their
order with other output and are not lost in a crash. Once a write has failed or taken a second, the
outlet is *behind*: callers no longer wait, and their bytes go into a bounded queue. When a write
succeeds again, the log says how many lines were dropped.
"""

import os
import select
import sys
import threading

from asyncrl.concurrency.dropping import DroppingQueue
from asyncrl.concurrency.threads import start_thread
from asyncrl.log import log

_PATIENCE_SECONDS = 1.0


class Outlet:
    """`name` says in the log whose lines were dropped."""

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor = descriptor
        self._name = name
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._queue: DroppingQueue[bytes] = DroppingQueue()
        self._is_idle = True
        self._is_behind = False
        self._dropped_lines = 0
        self._has_gap = False
        """Something was dropped between the last write and the next."""
        self._is_mid_line = False
        self._thread: threading.Thread | None = None
        """It starts with the first write. Most processes of environments never make one."""

    def write(self, data: bytes, keep: bool = False) -> None:
        """Never raises. With `keep`, the data is not dropped for want of room."""
        if not self._has_thread():
            if not self._is_behind:
                self._write_out(data)
            return
        is_own_warning = threading.current_thread() is self._thread
        with self._changed:
            self._thread = self._thread or start_thread(self._name, self._keep_writing)
            for dropped in self._queue.add(data, len(data), keep or is_own_warning):
                self._count_dropped(dropped)
            self._is_idle = False
            self._changed.notify_all()
            if not self._is_behind and not is_own_warning:
                self._is_behind = not self.drain(_PATIENCE_SECONDS)

    def drain(self, seconds: float | None = None) -> bool:
        """Wait until nothing is left to write. False if the time ran out."""
        if not self._has_thread():
            return True
        with self._changed:
            return self._changed.wait_for(lambda: self._is_idle, seconds)

    def _has_thread(self) -> bool:
        """A fork has no copy of it, and Python stops it at exit. It may have held the lock."""
        return os.getpid() == self._pid and not sys.is_finalizing()

    def _keep_writing(self) -> None:
        while True:
            data = self._take()
            if unwritten := self._write_out(data):
                self._count_dropped(unwritten.lstrip(b"\n"))
            elif lines := self._take_dropped():
                warn_of_dropped(self._name, lines)

    def _take(self) -> bytes:
        with self._changed:
            while not self._queue:
                self._is_idle = True
                self._is_behind = self._dropped_lines > 0
                self._changed.notify_all()
                self._changed.wait()
            start = b"\n" if self._has_gap and self._is_mid_line else b""
            self._has_gap = False
            return start + b"".join(self._queue.take_all())

    def _write_out(self, data: bytes) -> bytes:
        """Returns what could not be written."""
        while data:
            try:
                count = os.write(self._descriptor, data)
            except BlockingIOError:  # Any process that shares a terminal can set it not to block.
                select.select([], [self._descriptor], [])
            except OSError:
                break
            else:
                self._is_mid_line = not data.endswith(b"\n", 0, count)
                data = data[count:]
        return data

    def _count_dropped(self, data: bytes) -> None:
        with self._changed:
            self._dropped_lines += data.count(b"\n") or 1
            self._has_gap = True

    def _take_dropped(self) -> int:
        with self._changed:
            lines, self._dropped_lines = self._dropped_lines, 0
        return lines


def warn_of_dropped(output: str, lines: int) -> None:
    log.warning("dropped lines that could not be written", output=output, lines=lines)
