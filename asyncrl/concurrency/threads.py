"""Running blocking code off the loop."""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from asyncrl.concurrency.serial import is_serial

T = TypeVar("T")
_Job = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]


class Threads:
    """Up to `limit` threads, started on demand.

    Unlike an executor's, they are daemons: a function that never returns cannot stop the
    process from ending.
    """

    def __init__(self, name: str, limit: int = 1) -> None:
        self._name = name
        self._limit = limit
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._busy = 0

    def run(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """Cancelling the future skips a job that has not started, and abandons one that has."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._busy += 1
        if is_serial():
            future.get_loop().call_soon(lambda: self._finish(future, *_outcome(function, args)))
            return future
        if len(self._threads) < min(self._busy, self._limit):
            self._threads.append(threading.Thread(target=self._work, name=self._name, daemon=True))
            self._threads[-1].start()
        self._jobs.put((future, function, args))
        return future

    async def close(self, patience: float = 1.0) -> None:
        """Wait a little for running jobs: torch may abort if the interpreter exits under it."""
        for _ in self._threads:
            self._jobs.put(None)
        deadline = time.monotonic() + patience
        while any(thread.is_alive() for thread in self._threads) and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

    def _work(self) -> None:
        while job := self._jobs.get():
            self._do(*job)
            del job  # or an idle thread would keep its last batch alive

    def _do(self, future: asyncio.Future[Any], function: Callable[..., Any], args: Any) -> None:
        result, error = (None, None) if future.cancelled() else _outcome(function, args)
        with contextlib.suppress(RuntimeError):  # The loop has closed, so no one is waiting.
            future.get_loop().call_soon_threadsafe(self._finish, future, result, error)

    def _finish(self, future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
        self._busy -= 1
        if future.cancelled():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)


def in_background(done: Callable[[T], None], function: Callable[..., T], *args: Any) -> None:
    """Run the function in a thread that nothing waits for, and `done` on this loop."""
    loop = asyncio.get_running_loop()

    def work() -> None:
        result = function(*args)
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(done, result)

    threading.Thread(target=work, name="asyncrl-background", daemon=True).start()


def _outcome(function: Callable[..., Any], args: Any) -> tuple[Any, Exception | None]:
    try:
        return function(*args), None
    except BaseException as error:
        return None, _as_ordinary(error)


async def awaited(awaitable: Awaitable[T]) -> T:
    """Await the user's code. Only a real cancellation comes out as one."""
    try:
        return await awaitable
    except (asyncio.CancelledError, SystemExit) as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise _as_ordinary(error) from error


def _as_ordinary(error: BaseException) -> Exception:
    """Wrap the exceptions that would end a task or the loop instead of failing one call."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(repr(error))
    wrapped.__cause__ = error
    return wrapped
