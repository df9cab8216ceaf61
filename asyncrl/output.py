"""Output that neither blocks nor raises, so that no `print` or log line can stop a run.

Only Python's streams are replaced, and not the descriptors under them. Putting a pipe there would
hide the terminal from a debugger, and lose the last words of native code that crashes.
"""

import atexit
import contextlib
import io
import os
import select
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TextIO

from asyncrl.concurrency.threads import start_thread
from asyncrl.log import log

MOST_WAITING_BYTES = 1 << 20
_PATIENCE_SECONDS = 1.0
_EXIT_SECONDS = 5.0


class Writer(io.RawIOBase):
    """Writes to a descriptor from a thread. The descriptor may be full, closed or unread.

    While the output flows, `write` waits for the thread, so lines keep their order with other
    output and are not lost in a crash. Once a write has taken a second, callers no longer wait. If
    more than a megabyte then piles up, it is dropped, and the log later says how many lines.
    """

    mode = "wb"

    def __init__(self, descriptor: int, name: str) -> None:
        self.name = name
        self.waiting = bytearray()
        self._descriptor = descriptor
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._is_idle = True
        self._is_behind = False
        self._dropped_lines = 0
        self._thread: threading.Thread | None = None
        """The thread starts with the first write. Most environments' processes never write."""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        data = bytes(data)
        if not self._can_use_thread():
            if not self._is_behind:
                self._write_out(data)
            return len(data)
        with self._changed:
            self._thread = self._thread or start_thread(self.name, self._keep_writing)
            if len(self.waiting) > MOST_WAITING_BYTES:
                self._dropped_lines += self.waiting.count(b"\n")
                self.waiting.clear()
            self.waiting += data
            self._is_idle = False
            self._changed.notify_all()
            if not self._is_behind and threading.current_thread() is not self._thread:
                self._is_behind = not self.drain(_PATIENCE_SECONDS)
        return len(data)

    def drain(self, seconds: float | None = None) -> bool:
        """Wait until nothing is left to write. False if the time ran out."""
        if not self._can_use_thread():
            return True
        with self._changed:
            return self._changed.wait_for(lambda: self._is_idle, seconds)

    def _can_use_thread(self) -> bool:
        """False in a fork and at exit, where the thread is gone and may have left its lock held."""
        return os.getpid() == self._pid and not sys.is_finalizing()

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                while not self.waiting:
                    self._is_idle = True
                    self._is_behind = False
                    self._changed.notify_all()
                    self._changed.wait()
                data = bytes(self.waiting)
                self.waiting.clear()
            unwritten = self._write_out(data)
            with self._changed:
                lines = self._dropped_lines + unwritten.count(b"\n")
                self._dropped_lines = lines if unwritten else 0
            if lines and not unwritten:
                warn_of_dropped(self.name, lines)

    def _write_out(self, data: bytes) -> bytes:
        """Returns what could not be written."""
        with contextlib.suppress(OSError):
            while data:
                try:
                    data = data[os.write(self._descriptor, data) :]
                except BlockingIOError:  # Any process on a terminal can set it not to block.
                    select.select([], [self._descriptor], [])
        return data


def warn_of_dropped(output: str, lines: int) -> None:
    log.warning("dropped lines that could not be written", output=output, lines=lines)


_twins: dict[TextIO, tuple[TextIO, Writer]] = {}


def unblocked(stream: Any) -> Any:
    """A stand-in for a standard stream, which writes through a `Writer`.

    Any other stream, such as a notebook's, is returned as it is.
    """
    if stream is None or stream not in (sys.__stdout__, sys.__stderr__) or stream.closed:
        return stream
    if stream not in _twins:
        writer = Writer(stream.fileno(), stream.name)
        twin = io.TextIOWrapper(
            writer,
            stream.encoding,
            stream.errors,
            line_buffering=stream.line_buffering,
            write_through=stream.write_through,
        )
        _twins[stream] = twin, writer
    return _twins[stream][0]


def unblock_output() -> None:
    """Replace the standard streams for good. Use it only in a process that is asyncrl's own."""
    # A socket would take the number of a closed standard descriptor (`>&-`), and libuv aborts then.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stderr = unblocked(sys.stderr)
    sys.stdout = unblocked(sys.stdout)


@contextlib.contextmanager
def unblocked_stderr() -> Iterator[None]:
    """Replace standard error for a while, in the user's program. Uses may overlap."""
    original = sys.stderr
    twin = sys.stderr = unblocked(original)
    try:
        yield
    finally:
        if sys.stderr is twin:
            sys.stderr = original


@atexit.register
def drain_output() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for twin, writer in reversed(_twins.values()):  # Standard output may have a warning to log.
        with contextlib.suppress(ValueError):  # The user has closed it.
            twin.flush()
        writer.drain(deadline - time.monotonic())
