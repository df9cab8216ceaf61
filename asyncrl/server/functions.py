"""An exposed function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from asyncrl.concurrency.tasks import awaited
from asyncrl.concurrency.threads import Threads
from asyncrl.errors import RemoteError, RequestError, raised_by
from asyncrl.nests.nest import Nest, snapshot
from asyncrl.protocol.bodies import FunctionCall
from asyncrl.protocol.server_session import Request

_THREADS = 256  # blocked calls to one function before the next has to wait


class Function:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function
        self._on_loop = inspect.iscoroutinefunction(function)
        self.threads = Threads(name, _THREADS)

    async def call(self, request: Request) -> Nest:
        call = request.read(FunctionCall)
        run = functools.partial(self._function, *call.args, **call.kwargs)
        try:
            result = run() if self._on_loop else await self.threads.run(run)
            if inspect.isawaitable(result):
                result = await awaited(result)
        except Exception as error:
            raise raised_by(repr(self._name), error) from None
        try:
            return snapshot(result)
        except RequestError as error:
            raise RemoteError(f"{self._name!r} returned a bad result: {error}") from None
