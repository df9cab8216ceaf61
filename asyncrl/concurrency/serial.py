"""An event loop on which a program does the same things in the same order every time."""

import asyncio
import selectors
from collections.abc import Callable
from typing import Any

_TURN_SECONDS = 0.001


class SerialLoop(asyncio.SelectorEventLoop):
    """A loop whose clock counts its own turns, and which runs work for threads at once.

    So no timer depends on the machine's speed, or runs out while a debugger is stopped.
    """

    def __init__(self) -> None:
        self._counting = _CountingSelector()
        super().__init__(self._counting)

    def time(self) -> float:
        return self._counting.now

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Callable[..., Any], *args: Any
    ) -> asyncio.Future[Any]:
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future


class _CountingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        events = super().select(timeout)
        self.now += max(_TURN_SECONDS, timeout if timeout and not events else 0)
        return events


def is_serial() -> bool:
    return type(asyncio.get_running_loop()) is SerialLoop
