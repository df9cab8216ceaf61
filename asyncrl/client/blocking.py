"""The client without `await`, for threads, notebooks and simulators that own their loop."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any

from asyncrl.client.client import Client, Target
from asyncrl.client.jobs import JobsHandle
from asyncrl.client.model import ModelHandle
from asyncrl.client.queue import QueueHandle
from asyncrl.client.replay import ReplayHandle
from asyncrl.client.store import StoreHandle
from asyncrl.errors import Disconnected
from asyncrl.transport.secret import Secret

_HANDLES = (Client, JobsHandle, ModelHandle, QueueHandle, ReplayHandle, StoreHandle)


@contextlib.contextmanager
def connect_blocking(
    target: Target, *, secret: Secret = None, timeout: float = 30.0
) -> Iterator["Blocking"]:
    """Like `connect`, but calls block, `async with` is `with`, and `async for` is `for`.

    The handles are safe from many threads, whose calls share batches.
    """
    client = Client(target, timeout, secret)
    with _LoopThread() as thread, thread.entered(client) as blocking:
        yield blocking


class Blocking:
    """A client or one of its handles, with the same attributes and no `await`."""

    def __init__(self, target: Any, thread: "_LoopThread") -> None:
        self._target = target
        self._thread = thread

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._target, name)
        return (
            Blocking(value, self._thread) if inspect.ismethod(value) else self._thread.wrap(value)
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._target, "__func__", None) is JobsHandle.work:
            handler = _off_loop(args[0] if args else kwargs.pop("handler"))
            args = (handler, *args[1:])
        return self._thread.wrap(self._thread.run(lambda: self._target(*args, **kwargs)))

    def __dir__(self) -> list[str]:
        return [name for name in dir(self._target) if not name.startswith("_")]

    def __repr__(self) -> str:
        return f"<blocking {self._target!r}>"


def _off_loop(handler: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A plain handler runs in a thread, where it can use the blocking client."""
    if inspect.iscoroutinefunction(handler):
        return handler
    return lambda task: asyncio.to_thread(handler, task)


class _LoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._main, name="asyncrl-client", daemon=True)

    def __enter__(self) -> "_LoopThread":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def run(self, function: Callable[[], Any]) -> Any:
        """Call on the loop and wait for the outcome. Ctrl-C cancels the call."""

        async def call() -> Any:
            result = function()
            return await result if isinstance(result, Awaitable) else result

        with self._lock:
            if self._closed:
                raise Disconnected("the client was closed")
            future = asyncio.run_coroutine_threadsafe(call(), self._loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise Disconnected("the client was closed") from None
        finally:
            future.cancel()

    def wrap(self, value: Any) -> Any:
        if isinstance(value, _HANDLES):
            return Blocking(value, self)
        if isinstance(value, contextlib.AbstractAsyncContextManager):
            return self.entered(value)
        return self._iterate(value) if isinstance(value, AsyncGenerator) else value

    @contextlib.contextmanager
    def entered(self, manager: contextlib.AbstractAsyncContextManager[Any]) -> Iterator[Any]:
        value = self.run(manager.__aenter__)
        try:
            yield self.wrap(value)
        finally:
            with contextlib.suppress(Disconnected):
                self.run(lambda: manager.__aexit__(None, None, None))

    def _iterate(self, generator: AsyncGenerator[Any, None]) -> Iterator[Any]:
        # If this is abandoned, the loop's own hook closes the generator.
        with contextlib.suppress(StopAsyncIteration):
            while True:
                yield self.run(generator.__anext__)

    def _main(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stop.wait())
