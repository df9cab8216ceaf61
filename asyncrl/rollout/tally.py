"""Counting what a worker's actors do, between two of its reports."""

import asyncio

from asyncrl.reports import Means, WorkerReport

_TRACEBACKS = 10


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
