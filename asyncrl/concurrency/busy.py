"""How long an event loop has been busy, by two clocks that each miss something.

The kernel knows how long the loop's thread computed or waited for a core. But to the kernel, a call
that blocks looks like a loop with nothing to do. Sampling the loop from another thread finds a task
that blocks, but misses the loop's callbacks. The larger of the two times is the better estimate.
"""

import asyncio
import threading
import time
from typing import Self

from asyncrl.concurrency.threads import start_thread

_SAMPLE_SECONDS = 0.02


def runnable_seconds() -> float:
    """How long this thread has computed and, where Linux tells, waited for a core."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            waited_nanoseconds = int(file.read(128).split()[1])
    except (OSError, IndexError, ValueError):
        waited_nanoseconds = 0
    return time.thread_time() + waited_nanoseconds / 1e9


class TaskClock:
    """While it is entered, `seconds` grows whenever the running loop is inside a task."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._stopped = threading.Event()

    def __enter__(self) -> Self:
        start_thread("busy", self._watch, asyncio.get_running_loop())
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        last = time.monotonic()
        while not self._stopped.wait(_SAMPLE_SECONDS):
            now = time.monotonic()
            if asyncio.current_task(loop) is not None:
                self.seconds += now - last
            last = now
