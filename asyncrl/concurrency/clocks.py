"""Clocks: the time for decisions, the time in which a loop was listening, and a cheap timeout."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from asyncrl.concurrency.serial import is_serial


def now() -> float:
    """The time in seconds.

    It is finer than uvloop's milliseconds, and simulated in a serial run.
    """
    return this_clock()()


def this_clock() -> Callable[[], float]:
    """The clock that `now` reads on the running loop, for code that reads it often."""
    return asyncio.get_running_loop().time if is_serial() else time.perf_counter


class ListeningClock:
    """Counts only the seconds in which its reader was running, and not blocked or frozen."""

    def __init__(self, interval: float) -> None:
        """`interval` is the usual time between two readings."""
        self._longest_step = 2 * interval
        self._last = time.monotonic()
        self._seconds = 0.0

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last, self._longest_step)
        self._last = now
        return self._seconds


class Ticker:
    """Calls back at an interval, and counts only the time in which this loop was running.

    A loop that was busy or frozen for a minute has not been listening. When it wakes, it must not
    conclude that its peers are dead.
    """

    def __init__(self, interval: float, callback: Callable[[], None]) -> None:
        self.now = 0.0
        self._interval = interval
        self._callback = callback
        self._loop = asyncio.get_running_loop()
        self._schedule()

    def stop(self) -> None:
        self._timer.cancel()

    def _schedule(self) -> None:
        self._timer = self._loop.call_later(self._interval, self._tick, self._loop.time())

    def _tick(self, since: float) -> None:
        self.now += min(self._loop.time() - since, 2 * self._interval)
        self._schedule()
        self._callback()


class Watchdog:
    """A cheap timeout for one wait at a time. Use it with `with`, or from `begin` to `end`.

    Setting a timer and cancelling it costs more than a small step of an environment. So one timer
    stays set, and when it rings it checks the current wait. `name` is the setting that gave the
    seconds, for the error.
    """

    def __init__(self, seconds: float, name: str) -> None:
        self._seconds = seconds
        self._name = name
        self._loop: asyncio.AbstractEventLoop
        self._timer: asyncio.TimerHandle | None = None
        self._on_expiry: Callable[[], object] | None = None
        self._deadline = 0.0
        self._waiter: asyncio.Task[Any]
        self._cancellations = 0
        self._has_cancelled = False

    def begin(self, on_expiry: Callable[[], object]) -> None:
        if self._timer is None:
            self._loop = asyncio.get_running_loop()
            self._timer = self._loop.call_later(self._seconds, self._ring)
        self._deadline = self._loop.time() + self._seconds
        self._on_expiry = on_expiry

    def end(self) -> None:
        self._on_expiry = None

    def error(self) -> TimeoutError:
        return TimeoutError(f"it took over {self._name}, {self._seconds:g} s")

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def __enter__(self) -> None:
        waiter = asyncio.current_task()
        assert waiter is not None
        self._waiter = waiter
        self._cancellations = waiter.cancelling()
        self.begin(self._cancel_the_waiter)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._on_expiry = None
        if self._has_cancelled:
            self._has_cancelled = False
            if self._waiter.uncancel() <= self._cancellations and kind is asyncio.CancelledError:
                raise self.error() from None

    def _cancel_the_waiter(self) -> None:
        self._has_cancelled = True
        self._waiter.cancel()

    def _ring(self) -> None:
        self._timer = None
        if self._on_expiry is None:
            return
        if self._loop.time() < self._deadline:
            self._timer = self._loop.call_at(self._deadline, self._ring)
        else:
            self._on_expiry()
