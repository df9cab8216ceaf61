"""Where a worker's time goes, from one report to the next."""

import time

import msgspec

from asyncrl.agent.metrics import Tally
from asyncrl.agent.reports import WorkerSeconds
from asyncrl.concurrency.busy import TaskClock, runnable_seconds
from asyncrl.server.server import Server


class WorkerClocks:
    """Use it on the worker's loop. `replica` is the worker's own, if it has one."""

    def __init__(self, tasks: TaskClock, actors: int, replica: Server | None) -> None:
        self._tasks = tasks
        self._actors = actors
        self._replica = replica
        self._last = self._read()

    def lap(self, tally: Tally) -> WorkerSeconds:
        now = self._read()
        spent = now - self._last
        self._last = now
        awaited = tally.awaited_seconds / self._actors
        return msgspec.structs.replace(
            spent,
            blocked=tally.blocked_seconds,
            awaited=awaited,
            env=tally.blocked_seconds + awaited,
            # Its two clocks are not read at one instant, and a total must never fall.
            threads=max(0.0, spent.threads),
        )

    def _read(self) -> WorkerSeconds:
        cpu = time.process_time()
        keys = self._replica.stats()["keys"].values() if self._replica else ()
        return WorkerSeconds(
            wall=time.monotonic(),
            cpu=cpu,
            threads=cpu - time.thread_time(),
            loop=runnable_seconds(),
            tasks=self._tasks.seconds,
            model=max((key["forward_seconds"] for key in keys), default=0.0),
            inline=sum(key["forward_seconds"] for key in keys if key["inline"]),
        )
