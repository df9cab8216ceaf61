"""Evaluations during training: now and then, the workers play fixed seeds on pinned versions."""

import asyncio
import contextlib
import math
from pathlib import Path
from typing import NoReturn

from asyncrl import names
from asyncrl.checkpoints.folder import BEST, add_checkpoint, newest_checkpoint
from asyncrl.checkpoints.format import Checkpoint
from asyncrl.client.client import Client
from asyncrl.concurrency.threads import Threads
from asyncrl.config.schema import EvalTable
from asyncrl.errors import CheckpointError, Error
from asyncrl.log import log
from asyncrl.monitoring.records import Line
from asyncrl.run.coordinator.metrics import Metrics
from asyncrl.run.coordinator.progress import Progress
from asyncrl.run.coordinator.stopping import Stopping
from asyncrl.run.evaluation import Evaluation, sum_up


class Evaluator:
    """Runs one evaluation at a time, and keeps the best weights in a folder of their own.

    They are kept apart from the checkpoints, since a resume must not start from them.
    """

    def __init__(self, client: Client, table: EvalTable, folder: Path, keys: list[str]) -> None:
        self._client = client
        self._table = table
        self._folder = folder / BEST
        self._keys = keys
        self._best = -math.inf
        self._writer = Threads("best")  # One, since a cancelled write runs on.
        with contextlib.suppress(CheckpointError):
            if kept := newest_checkpoint(self._folder):
                self._best = kept.store["mean_return"]

    async def evaluate(self) -> tuple[Evaluation, int]:
        """Returns the outcome, and how many episodes failed."""
        async with self._client.pinned(self._keys) as pinned:
            versions = {key: pinned.model(key).version or 0 for key in self._keys}
            outcomes = await self._client.jobs(names.EVALUATE).map(
                [(number, versions) for number in range(self._table.episodes)],
                timeout=self._table.timeout,
                return_exceptions=True,
            )
            errors = [outcome for outcome in outcomes if isinstance(outcome, Error)]
            episodes = [outcome for outcome in outcomes if not isinstance(outcome, Error)]
            evaluation = sum_up(episodes, versions)
            if errors:
                log.error("evaluation episodes failed", count=len(errors), exc_info=errors[0])
            elif (score := _score(evaluation, episodes)) >= self._best:
                await self._keep(pinned, versions, score)
        return evaluation, len(errors)

    async def _keep(self, pinned: Client, versions: dict[str, int], score: float) -> None:
        weights = {}
        for key in versions:
            weights[key], _ = await pinned.model(key).weights()
        checkpoint = Checkpoint(weights, versions, {"mean_return": score}, name=BEST)
        try:
            await self._writer.run(self._write, checkpoint, score)
        except CheckpointError as error:
            log.error("cannot keep the best weights", cause=str(error))

    def _write(self, checkpoint: Checkpoint, score: float) -> None:
        if score >= self._best:  # A cancelled evaluation's write may have come in between.
            add_checkpoint(self._folder, checkpoint)
            self._best = score


def _score(evaluation: Evaluation, episodes: list[Line]) -> float:
    """The mean return, or minus infinity if any is missing, since the others' mean may mislead."""
    returns = [episode.get("return") for episode in episodes]
    missing = sum(not (isinstance(value, float) and math.isfinite(value)) for value in returns)
    if missing or evaluation.mean_return is None:
        log.warning("evaluation episodes gave no finite return", count=missing)
        return -math.inf
    return evaluation.mean_return


def evaluation_is_due(every_steps: int | None, progress: Progress) -> bool:
    if every_steps is None:
        return False
    return progress.env_steps // every_steps > progress.evaluated_at // every_steps


class Evaluations:
    """Starts an evaluation when one is due. Call `check` after adding steps."""

    def __init__(
        self, table: EvalTable, progress: Progress, metrics: Metrics, stopping: Stopping
    ) -> None:
        self.unpaused = asyncio.Event()
        self.unpaused.set()
        self._table = table
        self._progress = progress
        self._metrics = metrics
        self._stopping = stopping
        self._due = asyncio.Event()

    def is_due(self) -> bool:
        return evaluation_is_due(self._table.every_steps, self._progress)

    def check(self) -> None:
        if self.is_due() and not self._stopping.cause:
            self._due.set()

    async def keep_evaluating(self, evaluator: Evaluator) -> NoReturn:
        while True:
            self._due.clear()
            self.check()
            await self._due.wait()
            await self.evaluate(evaluator)

    async def evaluate(self, evaluator: Evaluator) -> None:
        steps = self._progress.env_steps
        if self._table.pause:
            self.unpaused.clear()
        try:
            evaluation, errors = await evaluator.evaluate()
            self._progress.evaluated_at = steps
            self._progress.eval_return = evaluation.mean_return
            figures = evaluation.line() | {"errors": errors, "env_steps": steps}
            await self._metrics.write({f"eval_{name}": value for name, value in figures.items()})
            self._stopping.check()
        finally:
            self.unpaused.set()
