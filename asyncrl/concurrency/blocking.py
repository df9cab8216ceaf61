"""Waiting for another thread, or for a loop in another thread, without `await`."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import queue
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Generic, Self, TypeVar

from asyncrl.concurrency.forks import inherited, watch_for_forks
from asyncrl.concurrency.tasks import as_ordinary
from asyncrl.concurrency.threads import start_thread
from asyncrl.errors import Disconnected

T = TypeVar("T")


class BlockingCall(Generic[T]):
    """A call across threads. One thread calls `run`, and another waits in `result`."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run(self) -> None:
        try:
            self._outcome.set_result(self._function())
        except BaseException as error:
            self._outcome.set_exception(as_ordinary(error))

    def result(self, seconds: float, name: str) -> T:
        """Wait for the outcome. `name` is the setting that gave the seconds, for the error."""
        if not concurrent.futures.wait([self._outcome], min(seconds, threading.TIMEOUT_MAX)).done:
            raise TimeoutError(f"it took over {name}, {seconds:g} s")
        return self._outcome.result()


def run_apart(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a new loop in a new thread, since this thread may be running a loop."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, asyncio.run, coroutine).result()


class LoopThread:
    """A loop in its own thread. `what` names it in the error that it gives once it has closed."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._lock = threading.Lock()
        self._refusal = ""
        """Why it takes no more calls. It is empty while it does."""
        watch_for_forks(self)

    def __enter__(self) -> Self:
        self._thread = start_thread(self._what, self._main)
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(Disconnected), self._lock:
            self._check_open()
            self._refusal = f"the {self._what} was closed"
            self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def on_fork(self) -> None:
        self._lock = threading.Lock()  # Another thread may have held it.
        self._refusal = inherited(self._what)

    def submit(self, function: Callable[[], Any]) -> concurrent.futures.Future[Any]:
        """Call the function on the loop, and await its result there if that is awaitable."""
        with self._lock:
            self._check_open()
            return asyncio.run_coroutine_threadsafe(_result_of(function), self._loop)

    def run(self, function: Callable[[], Any]) -> Any:
        """Like `submit`, but wait for the outcome. Ctrl-C cancels the call.

        It waits on a `SimpleQueue`, which is written in C. Ctrl-C in a `Future`'s Python can leave
        that future's lock held, and the loop would then wait for the lock for ever.
        """
        if threading.current_thread() is self._thread:
            result = function()
            if inspect.iscoroutine(result):
                result.close()
                raise RuntimeError(f"this would block the {self._what}'s own loop for ever")
            return result
        started: list[asyncio.Task[Any]] = []
        finished: queue.SimpleQueue[asyncio.Task[Any]] = queue.SimpleQueue()

        def start() -> None:
            started.append(self._loop.create_task(_result_of(function)))
            started[0].add_done_callback(finished.put)

        try:
            self._call_soon(start)
            return finished.get().result()
        except asyncio.CancelledError:
            raise Disconnected(f"the {self._what} was closed") from None
        except BaseException:
            with contextlib.suppress(Disconnected):
                self._call_soon(lambda: [task.cancel() for task in started])
            raise

    def _call_soon(self, function: Callable[[], object]) -> None:
        with self._lock:
            self._check_open()
            self._loop.call_soon_threadsafe(function)

    def _check_open(self) -> None:
        if self._refusal:
            raise Disconnected(self._refusal)

    def _main(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stop.wait())


async def _result_of(function: Callable[[], Any]) -> Any:
    result = function()
    return await result if inspect.isawaitable(result) else result
