"""Standard output and error that neither block nor raise, so that no `print` can stop a run.

Only Python's streams are replaced, and not the descriptors under them. Putting a pipe there would
hide the terminal from a debugger, and lose the last words of native code that crashes.
"""

import atexit
import contextlib
import io
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

from asyncrl.concurrency.outlet import Outlet

_EXIT_SECONDS = 5.0

_twins: dict[TextIO, tuple[TextIO, Outlet]] = {}


class _Bytes(io.RawIOBase):
    """The `buffer` of a twin."""

    mode = "wb"

    def __init__(self, original: TextIO, outlet: Outlet) -> None:
        self.name = original.name
        self._original = original
        self._outlet = outlet

    def write(self, data: Any) -> int:
        copy = bytes(data)
        if copy:
            self._outlet.write(copy)
        return len(copy)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._original.fileno()

    def isatty(self) -> bool:
        return self._original.isatty()


def unblocked(stream: Any) -> Any:
    """The twin of a standard stream, which writes through an `Outlet`.

    Any other stream, such as a notebook's, is returned as it is.
    """
    if stream is None or stream not in (sys.__stdout__, sys.__stderr__) or stream.closed:
        return stream
    if stream not in _twins:
        outlet = Outlet(stream.fileno(), "stdout" if stream is sys.__stdout__ else "stderr")
        twin = io.TextIOWrapper(
            _Bytes(stream, outlet),
            stream.encoding,
            stream.errors,
            line_buffering=stream.line_buffering,
            write_through=stream.write_through,
        )
        _twins[stream] = twin, outlet
    return _twins[stream][0]


def unblock_output() -> None:
    """For the rest of a process that is asyncrl's own."""
    # A socket would take the number of a closed standard descriptor (`>&-`), and libuv aborts then.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stderr = unblocked(sys.stderr)
    sys.stdout = unblocked(sys.stdout)


@contextlib.contextmanager
def unblocked_stderr() -> Iterator[None]:
    """For a while, in the user's program. These may overlap, as two runs on one loop do."""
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
    for twin, outlet in reversed(_twins.values()):  # Standard output may have a warning to log.
        with contextlib.suppress(ValueError):  # The user has closed it.
            twin.flush()
        outlet.drain(deadline - time.monotonic())
