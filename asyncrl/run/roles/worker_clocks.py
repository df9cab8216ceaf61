"""Where a worker's time goes, from one report to the next."""

import time
from collections.abc import Mapping

from asyncrl.agent.metrics import Tally
from asyncrl.concurrency.busy import TaskClock, runnable_seconds
from asyncrl.server.inference.key import Key


class WorkerClocks:
    """Use it on the worker's loop. `local_keys` are those of its own replica, if it has one."""

    def __init__(self, tasks: TaskClock, actors: int, local_keys: Mapping[str, Key]) -> None:
        self._tasks = tasks
        self._actors = actors
        self._local_keys = local_keys
        self._last = self._read()

    def lap(self, tally: Tally) -> dict[str, float]:
        """Seconds since the last lap. `monitoring.bottleneck.WorkerTime` explains the names."""
        now = self._read()
        seconds = {name: now[name] - self._last[name] for name in now}
        self._last = now
        seconds["blocked"] = tally.blocked_seconds
        seconds["awaited"] = tally.awaited_seconds / self._actors
        seconds["env"] = seconds["blocked"] + seconds["awaited"]
        # Its two clocks are not read at one instant, and a total must never fall.
        seconds["threads"] = max(0.0, seconds["threads"])
        return seconds

    def _read(self) -> dict[str, float]:
        cpu = time.process_time()
        forward = [key.stats()["forward_seconds"] for key in self._local_keys.values()]
        return {
            "wall": time.monotonic(),
            "cpu": cpu,
            "threads": cpu - time.thread_time(),
            "loop": runnable_seconds(),
            "tasks": self._tasks.seconds,
            "model": max(forward, default=0.0),
        }
