"""A timeout that is cheap to enter, for a wait that is repeated thousands of times a second."""

import asyncio
from typing import Any


class Watchdog:
    """Like `asyncio.timeout`, for one wait at a time. `name` is the setting, for the error.

    Setting a timer and cancelling it costs more than a small step of an environment. So one timer
    stays set, and when it rings it looks at the wait of that moment.
    """

    def __init__(self, seconds: float, name: str) -> None:
        self._seconds = seconds
        self._name = name
        self._timer: asyncio.TimerHandle | None = None
        self._waiter: asyncio.Task[Any] | None = None
        self._deadline = 0.0
        self._cancellations = 0
        self._expired = False

    def __enter__(self) -> None:
        waiter = self._waiter = asyncio.current_task()
        assert waiter is not None
        loop = waiter.get_loop()
        self._deadline, self._cancellations = loop.time() + self._seconds, waiter.cancelling()
        if self._timer is None:
            self._timer = loop.call_at(self._deadline, self._ring)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        waiter, self._waiter = self._waiter, None
        if self._expired and waiter:
            self._expired = False
            if waiter.uncancel() <= self._cancellations and kind is asyncio.CancelledError:
                raise TimeoutError(f"it took over {self._name}, {self._seconds:g} s") from None

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _ring(self) -> None:
        self._timer = None
        if self._waiter:
            loop = self._waiter.get_loop()
            if loop.time() < self._deadline:
                self._timer = loop.call_at(self._deadline, self._ring)
            else:
                self._expired = True
                self._waiter.cancel()
