"""Figures that are gathered in one process and summed up in another."""

import asyncio
import math
import numbers
from collections.abc import Mapping
from typing import Any

from asyncrl.agent.reports import Gauges, Totals, WorkerReport
from asyncrl.errors import RequestError

_TRACEBACKS = 10


class Means:
    """The mean of each name's numbers, ignoring NaN. Of text, the last one is kept."""

    def __init__(self) -> None:
        self._totals: Totals = {}

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            if isinstance(value, str):
                self._totals[name] = value
            elif value is not None and not math.isnan(number := _number(name, value)):
                self.merge({name: (number, 1)})

    def merge(self, totals: Totals) -> None:
        for name, total in totals.items():
            own = self._totals.get(name)
            if isinstance(own, tuple) and isinstance(total, tuple):
                total = own[0] + total[0], own[1] + total[1]
            self._totals[name] = total

    def take_totals(self) -> Totals:
        """What `merge` takes. Starts afresh."""
        totals, self._totals = self._totals, {}
        return totals

    def take_means(self) -> dict[str, float | str]:
        totals = self.take_totals().items()
        return {name: t if isinstance(t, str) else t[0] / t[1] for name, t in totals}


def as_gauges(figures: Mapping[str, Any]) -> Gauges:
    """A count stays a whole number."""
    gauges: Gauges = {}
    for name, value in figures.items():
        if isinstance(value, str):
            gauges[name] = str(value)
        elif isinstance(value, numbers.Integral):
            gauges[name] = int(value)
        elif value is not None:
            gauges[name] = _number(name, value)
    return gauges


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise RequestError(f"the metric {name!r} must be one number, not {value!r:.80}") from None


class Tally:
    """What a worker's actors have done since its last report."""

    def __init__(self) -> None:
        self.steps = 0
        self.returns: list[float] = []
        self.env_errors = 0
        self.blocked_seconds = self.awaited_seconds = 0.0
        """In environments: holding the loop up, and summed over the actors that waited."""
        self.metrics = Means()
        self.resumed: asyncio.Event | None = None
        """While training is paused, the event that ends the pause."""
        self._causes: set[str] = set()

    def is_news(self, cause: str) -> bool:
        """Whether a failure deserves its traceback: the first few different ones do."""
        news = cause not in self._causes and len(self._causes) < _TRACEBACKS
        if news:
            self._causes.add(cause)
        return news

    def take(self, role: str) -> WorkerReport:
        metrics = self.metrics.take_totals()
        report = WorkerReport(
            steps=self.steps,
            returns=self.returns,
            env_errors=self.env_errors,
            metrics=metrics,
            role=role,
        )
        self.steps, self.returns, self.env_errors = 0, [], 0
        self.blocked_seconds = self.awaited_seconds = 0.0
        return report
