"""Running blocking code off the loop. Every thread of asyncrl's starts here.

All of these threads are daemons. The threads of `asyncio.to_thread` are not, so there a model or a
simulator that never returned would keep its process from ending.
"""

import asyncio
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from asyncrl.concurrency.serial import is_serial
from asyncrl.concurrency.tasks import as_ordinary, resolve

T = TypeVar("T")
Done = Callable[[Any, Exception | None], object]
_Job = tuple[Callable[[], Any], Done]


def start_thread(name: str, function: Callable[..., object], *args: Any) -> threading.Thread:
    """Start a thread for a long-lived function, whose result no one waits for."""
    thread = threading.Thread(target=function, args=args, name=f"asyncrl-{name}", daemon=True)
    thread.start()
    return thread


class Threads:
    """Up to `limit` threads, started on demand, for one loop."""

    def __init__(self, name: str, limit: int = 1) -> None:
        self._name = name
        self._limit = limit
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._busy = 0

    def start(self, function: Callable[[], Any], done: Done) -> None:
        """Run the function in a thread, and then `done(result, error)` on the loop."""
        self._busy += 1
        if len(self._threads) < min(self._busy, self._limit):
            loop = asyncio.get_running_loop()
            if is_serial():
                loop.call_soon(lambda: self._finish(done, *outcome_of(function)))
                return
            try:
                self._threads.append(start_thread(self._name, self._work, loop))
            except (RuntimeError, MemoryError) as error:  # The system allows no further thread.
                loop.call_soon(self._finish, done, None, error)
                return
        self._jobs.put((function, done))

    def run(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Run the function in a thread.

        Cancelling the future skips it, or abandons it if it has begun.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self.start(
            lambda: None if future.cancelled() else function(*args),
            functools.partial(resolve, future),
        )
        return future

    def dismiss(self) -> None:
        """Let each thread end once it has nothing more to run."""
        for _ in self._threads:
            self._jobs.put(None)

    def alive(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    async def close(self, patience: float = 1.0) -> None:
        """Wait a little for running functions. torch may abort if Python exits under it."""
        self.dismiss()
        deadline = time.monotonic() + patience
        while self.alive() and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while job := self._jobs.get():
            try:
                loop.call_soon_threadsafe(self._finish, job[1], *outcome_of(job[0]))
            except RuntimeError:  # The loop has closed, so no one is waiting.
                return
            del job  # or an idle thread would keep its last batch alive

    def _finish(self, done: Done, result: Any, error: Exception | None) -> None:
        self._busy -= 1
        done(result, error)


def in_thread(name: str, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
    """Run one function in a thread of its own."""
    threads = Threads(name)
    future = threads.run(function, *args)
    threads.dismiss()
    return future


def outcome_of(function: Callable[[], Any]) -> tuple[Any, Exception | None]:
    """The function's result or its error, as a pair. Ctrl-C is not caught."""
    try:
        return function(), None
    except BaseException as error:
        if (
            type(error) is KeyboardInterrupt
            and threading.current_thread() is threading.main_thread()
        ):
            raise
        return None, as_ordinary(error)
