"""Where a run's time goes, as totals. `status` compares two readings of them."""

import asyncio
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from asyncrl.concurrency.busy import TaskClock
from asyncrl.monitoring.bottleneck import WorkerTime

_SAMPLE_SECONDS = 0.03
_REPORTS_A_SECOND = 400


class Load:
    def __init__(self, is_connected: Callable[[str], bool], env_mode: str) -> None:
        self._is_connected = is_connected
        self._env_mode = env_mode
        self._totals: Counter[str] = Counter()
        self._roles: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._sessions: set[str] = set()
        self._server_tasks = TaskClock()

    def report_interval(self) -> float:
        """How often a worker should report, so that many of them do not swamp the server."""
        return len(self._sessions) / _REPORTS_A_SECOND

    def add_worker(self, session: str, role: str, seconds: Mapping[str, float]) -> None:
        self._sessions.add(session)
        seconds = _completed(seconds, self._env_mode)
        self._totals.update({f"worker_{name}": value for name, value in seconds.items()})
        self._roles[role].update(seconds)

    async def watch(self, learner_is_busy: Callable[[], bool]) -> NoReturn:
        """Time the server's tasks, and the learner, whose own loop stands still while it works."""
        with self._server_tasks:
            while True:
                await asyncio.sleep(_SAMPLE_SECONDS)
                self._totals.update(learner_samples=1, learner_busy=int(learner_is_busy()))

    def read(self) -> dict[str, Any]:
        self._sessions = set(filter(self._is_connected, self._sessions))
        totals = {**self._totals, "server_tasks": self._server_tasks.seconds}
        roles = [{"role": role, "seconds": dict(own)} for role, own in self._roles.items()]
        return {"workers": len(self._sessions), "totals": totals, "roles": roles}


def _completed(seconds: Mapping[str, float], env_mode: str) -> dict[str, float]:
    """A worker's seconds, with estimates where an older one gives only wall, cpu and env."""
    estimates = {field.name: 0.0 for field in dataclasses.fields(WorkerTime)}
    estimates["loop"] = seconds.get("cpu", 0.0)
    estimates["blocked" if env_mode == "inline" else "awaited"] = seconds.get("env", 0.0)
    return {**estimates, **seconds}
