"""Where a run's time goes, as totals. `status` compares two readings of them."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

_SAMPLE_SECONDS = 0.03
_REPORTS_A_SECOND = 400


class Load:
    def __init__(self, is_connected: Callable[[str], bool]) -> None:
        self._is_connected = is_connected
        self._totals: Counter[str] = Counter()
        self._sessions: set[str] = set()

    def report_interval(self) -> float:
        """How often a worker should report, so that many of them do not swamp the server."""
        return len(self._sessions) / _REPORTS_A_SECOND

    def add_worker(self, session: str, seconds: Mapping[str, float]) -> None:
        self._sessions.add(session)
        self._totals.update({f"worker_{name}": value for name, value in seconds.items()})

    async def watch_learner(self, is_busy: Callable[[], bool]) -> NoReturn:
        """The learner's loop stands still while it works, so it cannot time itself."""
        while True:
            await asyncio.sleep(_SAMPLE_SECONDS)
            self._totals.update(learner_samples=1, learner_busy=is_busy())

    def read(self) -> dict[str, Any]:
        self._sessions = set(filter(self._is_connected, self._sessions))
        return {"workers": len(self._sessions), "totals": dict(self._totals)}
