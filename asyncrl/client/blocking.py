"""The client without `await`, for threads, notebooks and simulators that own their loop.

The ordinary client runs on a loop in another thread. Each method here runs the method of the same
name on that loop, and waits for the result. Model calls avoid the change of thread when they can:
one thread at a time sends its call itself, over a `DirectLine`. To do so, `BlockingModel` uses the
private state of its `ModelHandle`.
"""

import concurrent.futures
import contextlib
import inspect
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from asyncrl.client.client import Client
from asyncrl.client.direct import DirectLine
from asyncrl.client.jobs import JobsHandle
from asyncrl.client.model import ModelHandle
from asyncrl.client.queue import QueueHandle, Slot
from asyncrl.client.replay import ReplayHandle
from asyncrl.client.router import Endpoint, Target
from asyncrl.client.rows import RowWriter, error_of, whole_output
from asyncrl.client.store import StoreHandle
from asyncrl.concurrency.blocking import LoopThread
from asyncrl.concurrency.threads import in_thread
from asyncrl.errors import Disconnected, Error
from asyncrl.nests.nest import Nest, snapshot
from asyncrl.protocol.frames import APART, Part
from asyncrl.protocol.pending import PendingRows
from asyncrl.transport.secret import Secret

_HANDLES = (JobsHandle, QueueHandle, ReplayHandle, Slot, StoreHandle)


@contextlib.contextmanager
def connect_blocking(
    target: Target, *, secret: Secret = None, timeout: float = 30.0, prefer: Endpoint | None = None
) -> Iterator["BlockingClient"]:
    """Like `connect`, but calls block, `async with` is `with`, and `async for` is `for`.

    The handles are safe from many threads, whose calls share batches.
    """
    client = Client(target, timeout, secret, prefer)
    router = client._router
    first, *others = router.connections
    with contextlib.ExitStack() as exits:
        line = None if others or first.address.in_process else DirectLine(router)
        if line:
            exits.callback(line.close)
        bridge = Bridge(exits.enter_context(LoopThread("client")), _HANDLES, line)
        yield exits.enter_context(bridge.entered(client))


class Blocking:
    """A client, a server or one of their handles, with the same attributes and no `await`."""

    def __init__(self, target: Any, bridge: "Bridge") -> None:
        self._target = target
        self._bridge = bridge

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._target, name)
        if inspect.ismethod(value):
            return Blocking(value, self._bridge)
        return self._bridge.wrap(value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._target, "__func__", None) is JobsHandle.work:
            handler = _off_loop(args[0] if args else kwargs.pop("handler"))
            args = (handler, *args[1:])
        return self._bridge.wrap(self._bridge.thread.run(lambda: self._target(*args, **kwargs)))

    def __dir__(self) -> list[str]:
        return [name for name in {*dir(self._target), *dir(type(self))} if not name.startswith("_")]

    def __repr__(self) -> str:
        return f"<blocking {self._target!r}>"


class BlockingClient(Blocking):
    def __init__(self, client: Client, bridge: "Bridge") -> None:
        super().__init__(client, bridge)
        self._models: dict[str, BlockingModel] = {}

    def model(self, key: str) -> "BlockingModel":
        if key not in self._models:
            self._models[key] = self.__getattr__("model")(key)
        return self._models[key]

    def call(self, name: str, /, *args: Nest, **kwargs: Nest) -> Nest:
        if self._target._router.entries.get(name):
            return self.model(name)(*args, **kwargs)
        return self.__getattr__("call")(name, *args, **kwargs)


class BlockingModel(Blocking):
    def __init__(self, handle: ModelHandle, bridge: "Bridge") -> None:
        super().__init__(handle, bridge)
        self._line = bridge.line
        self._flags = 0
        if bridge.line:
            self._writer = RowWriter(handle._target, bridge.line.sharing)

    def __call__(self, /, *args: Nest, **kwargs: Nest) -> Nest:
        """Run one row, without a batch axis."""
        handle = self._target
        parts = self._exchange(self._one_row, args, kwargs)
        if parts is None:
            return super().__call__(*args, **kwargs)
        (part,) = parts
        if part.plan is None:
            self._flags = APART
            raise error_of(part)
        self._flags = 0
        (result,) = part.plan.read(part.payload, 1)
        return (result, part.version) if handle._target.stamped else result

    def many(self, /, *args: Nest, **kwargs: Nest) -> Nest:
        """Run any number of rows, given along a leading axis, on one version."""
        parts = self._exchange(self._many_rows, args, kwargs)
        if parts is None:
            return self.__getattr__("many")(*args, **kwargs)
        output = whole_output(parts)
        return (output, parts[0].version) if self._target._target.stamped else output

    def submit(self, /, *args: Nest, **kwargs: Nest) -> concurrent.futures.Future[Nest]:
        """Start a call of one row, and return at once. Cancelling the future cancels the call."""
        past = {"past": kwargs.pop("past")} if self._target._has_past(kwargs) else {}
        try:
            args, kwargs = snapshot((args, kwargs))
        except Error as error:
            failed: concurrent.futures.Future[Nest] = concurrent.futures.Future()
            failed.set_exception(error)
            return failed
        return self._bridge.thread.submit(lambda: self._target(*args, **kwargs, **past))

    def _exchange(
        self, write: Callable[[Nest, Nest], PendingRows], args: Nest, kwargs: Nest
    ) -> list[Part] | None:
        """Make the call in this thread. Returns None if the direct line cannot take it now."""
        line = self._line
        if line is None or self._target._stacker.entry is None:
            return None
        if kwargs and self._target._has_past(kwargs):  # Pasts belong to the loop's session.
            return None
        token = object()
        try:
            line.users[token] = None
            return line.exchange(write(args, kwargs)) if len(line.users) == 1 else None
        finally:
            del line.users[token]

    def _one_row(self, args: Nest, kwargs: Nest) -> PendingRows:
        handle = self._target
        route, row = handle._write_row(self._writer, args, kwargs)
        return PendingRows(route, handle._target.pin, 1, self._flags, row)

    def _many_rows(self, args: Nest, kwargs: Nest) -> PendingRows:
        self._target._check_pin()
        return self._writer.whole(args, kwargs, self._target._stacker.depth)


def _off_loop(handler: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A plain handler runs in a thread, where it can use the blocking client."""
    if inspect.iscoroutinefunction(handler):
        return handler
    return lambda task: in_thread("handler", handler, task)


class Bridge:
    """Wraps the values of a loop in another thread, so that a plain thread can use them.

    Instances of the classes in `handles` are wrapped in `Blocking`.
    """

    def __init__(
        self, thread: LoopThread, handles: tuple[type, ...], line: DirectLine | None = None
    ) -> None:
        self._handles = handles
        self.thread = thread
        self.line = line

    def wrap(self, value: Any) -> Any:
        if isinstance(value, Client):
            return BlockingClient(value, self)
        if isinstance(value, ModelHandle):
            return BlockingModel(value, self)
        if isinstance(value, self._handles):
            return Blocking(value, self)
        if isinstance(value, contextlib.AbstractAsyncContextManager):
            return self.entered(value)
        return self._iterate(value) if isinstance(value, AsyncGenerator) else value

    @contextlib.contextmanager
    def entered(self, manager: contextlib.AbstractAsyncContextManager[Any]) -> Iterator[Any]:
        value = self.thread.run(manager.__aenter__)
        try:
            yield self.wrap(value)
        finally:
            with contextlib.suppress(Disconnected):
                self.thread.run(lambda: manager.__aexit__(None, None, None))

    def _iterate(self, generator: AsyncGenerator[Any, None]) -> Iterator[Any]:
        # If this is abandoned, the loop's own hook closes the generator.
        with contextlib.suppress(StopAsyncIteration):
            while True:
                yield self.thread.run(generator.__anext__)
