"""Stopping a run as soon as one of its rules holds.

`StopRules` decides, and reads no clock. `Stopping` tells it what happens, and keeps the timers.
"""

import asyncio
import statistics
import time
from collections.abc import Coroutine
from typing import Any

from asyncrl.concurrency.tasks import running
from asyncrl.config.schema import StopTable
from asyncrl.reports import WorkerReport
from asyncrl.run.coordinator.progress import RECENT_EPISODES, Progress

_START_SECONDS = 10.0  # after a worker joins, `stop.seconds` counts even if it makes no step
_STALL_SECONDS = 5.0  # without steps after `learn` has returned, the run is over


class StopRules:
    """The rules of `[stop]`, and the run's clock, which starts with the first step."""

    def __init__(self, table: StopTable, progress: Progress) -> None:
        self.learner_has_returned = False
        self._table = table
        self._progress = progress
        self._origin: float | None = None
        """The time at which `progress.seconds` would have been zero."""
        self._first_join: float | None = None
        self._last_step: float | None = None

    def worker_joined(self, now: float) -> None:
        if self._first_join is None:
            self._first_join = now

    def played(self, now: float, seconds: float) -> None:
        """Note that a worker has made steps during the last `seconds`."""
        if self._origin is None:
            self._origin = now - seconds - self._progress.seconds
        self._last_step = now
        self._progress.seconds = now - self._origin

    def add_episodes(self, returns: list[float]) -> None:
        """Count episodes, and stop counting at the one with which the rule `mean_return` holds."""
        for episode_return in returns:
            self._progress.add_episode(episode_return)
            if self._has_mean_return():
                return

    def cause(self, now: float) -> str | None:
        """The first rule that holds."""
        table, progress = self._table, self._progress
        if self._has_mean_return():
            return "mean_return"
        if _reaches(progress.eval_return, table.eval_return):
            return "eval_return"
        if _reaches(progress.env_steps, table.env_steps):
            return "env_steps"
        if _reaches(self.seconds(now), table.seconds):
            return "seconds"
        has_no_rule = table == StopTable()
        if self.learner_has_returned and (has_no_rule or _reaches(now, self._stall_time())):
            return "learner"
        return None

    def seconds_left(self, now: float) -> float | None:
        """The seconds until a rule will hold even if nothing more happens, or None."""
        if self._table.seconds is not None and self._first_join is not None:
            return self._table.seconds - self.seconds(now)
        stall_time = self._stall_time()
        return None if stall_time is None else stall_time - now

    def seconds(self, now: float) -> float:
        """How long the run has played, for `stop.seconds`."""
        if self._origin is not None:
            return now - self._origin
        if self._first_join is not None:
            return self._progress.seconds + now - self._first_join - _START_SECONDS
        return self._progress.seconds

    def _stall_time(self) -> float | None:
        last = self._first_join if self._last_step is None else self._last_step
        if last is None or not self.learner_has_returned or self._table.seconds is not None:
            return None
        return last + _STALL_SECONDS

    def _has_mean_return(self) -> bool:
        returns = self._progress.recent_returns
        if self._table.mean_return is None or len(returns) < RECENT_EPISODES:
            return False
        return statistics.fmean(returns) >= self._table.mean_return


class Stopping:
    """Stops the run when a rule holds. Call `check` after changing the progress directly."""

    def __init__(self, table: StopTable, progress: Progress) -> None:
        self._rules = StopRules(table, progress)
        self.cause: str | None = None
        self.stopped = asyncio.Event()
        self._hurried = asyncio.Event()
        self._progress = progress
        self._timer: asyncio.TimerHandle | None = None

    def stop(self, cause: str) -> None:
        """Stop the run. Only the first cause counts."""
        self.cause = self.cause or cause
        self.stopped.set()

    def stop_in_a_hurry(self, cause: str) -> None:
        """Stop, and shorten the waits at the end. It is for a signal or a failure."""
        self.stop(cause)
        self._hurried.set()

    async def allow(self, work: Coroutine[Any, Any, Any], seconds: float, hurried: float) -> bool:
        """Run `work` for up to `seconds`, or `hurried` seconds after a hurry.

        Returns whether it ended.
        """

        async def hurry() -> None:
            await self._hurried.wait()
            await asyncio.sleep(hurried)

        async with running(work, hurry()) as tasks:
            await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            return tasks[0].done()

    def on_join(self) -> None:
        self._rules.worker_joined(time.monotonic())
        self.check()

    def on_report(self, report: WorkerReport, seconds: float) -> None:
        """Count what a worker has done in the last `seconds`."""
        if report.steps or report.returns:
            self._rules.played(time.monotonic(), seconds)
        self._progress.env_steps += report.steps
        self._progress.env_errors += report.env_errors
        self._rules.add_episodes(report.returns)
        self.check()

    def on_learner(self, has_returned: bool) -> None:
        self._rules.learner_has_returned = has_returned
        self.check()

    def check(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.cause:
            return
        now = time.monotonic()  # A serial loop's own clock does not keep to the wall's.
        if cause := self._rules.cause(now):
            if cause == "seconds":
                self._progress.seconds = self._rules.seconds(now)
            self.stop(cause)
        elif (left := self._rules.seconds_left(now)) is not None:
            self._timer = asyncio.get_running_loop().call_later(left, self.check)


def _reaches(value: float | None, target: float | None) -> bool:
    return value is not None and target is not None and value >= target
