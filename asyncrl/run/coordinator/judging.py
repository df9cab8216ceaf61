"""Evaluation during training: the workers play fixed seeds on pinned versions."""

import contextlib
import math
from pathlib import Path
from typing import Any, NoReturn

from asyncrl.agent import names
from asyncrl.checkpoints.folder import BEST, add_checkpoint, newest_checkpoint
from asyncrl.checkpoints.format import Checkpoint
from asyncrl.client.client import Client, with_models
from asyncrl.client.model import ModelHandle
from asyncrl.concurrency.threads import Threads
from asyncrl.config.schema import Config
from asyncrl.errors import CheckpointError, Error
from asyncrl.log import log
from asyncrl.run.evaluation import play_episode, sum_up


class Judge:
    """Beside the server. It keeps the best weights apart, since a resume must not start there."""

    def __init__(self, client: Client, config: Config, folder: Path, keys: list[str]) -> None:
        self._client = client
        self._table = config.eval
        self._folder = folder / BEST
        self._keys = keys
        self._best = -math.inf
        self._writer = Threads("asyncrl-best")  # One, since a cancelled write runs on.
        with contextlib.suppress(CheckpointError):
            if kept := newest_checkpoint(self._folder):
                self._best = kept.store["mean_return"]

    async def evaluate(self) -> dict[str, Any]:
        async with contextlib.AsyncExitStack() as pins:
            models = await _pin(self._client, dict.fromkeys(self._keys), pins)
            versions = {key: model.version or 0 for key, model in models.items()}
            outcomes = await self._client.jobs(names.EVALUATE).map(
                [(number, versions) for number in range(self._table.episodes)],
                timeout=self._table.timeout,
                return_exceptions=True,
            )
            if errors := [outcome for outcome in outcomes if isinstance(outcome, Error)]:
                log.error("evaluation episodes failed", count=len(errors), exc_info=errors[0])
            figures = sum_up([o for o in outcomes if not isinstance(o, Error)], versions)
            if not errors and (figures["mean_return"] or 0) >= self._best:
                await self._keep(models, versions, figures["mean_return"] or 0)
        return figures | {"errors": len(errors)}

    async def _keep(
        self, models: dict[str, ModelHandle], versions: dict[str, int], score: float
    ) -> None:
        weights = {key: (await model.weights())[0] for key, model in models.items()}
        checkpoint = Checkpoint(weights, versions, {"mean_return": score}, name=BEST)
        self._best = score
        try:
            await self._writer.run(add_checkpoint, self._folder, checkpoint)
        except CheckpointError as error:
            log.error("cannot keep the best weights", cause=str(error))


async def work_on_evaluations(client: Client, config: Config) -> NoReturn:
    """In a worker. The agent's `evaluate` gets a client whose keys are all pinned."""

    async def handle(task: tuple[int, dict[str, int | None]]) -> dict[str, Any]:
        number, versions = task
        async with contextlib.AsyncExitStack() as pins:
            pinned = with_models(client, await _pin(client, versions, pins))
            return await play_episode(pinned, config, number)

    await client.jobs(names.EVALUATE).work(handle, config.rollout.concurrency)


async def _pin(
    client: Client, versions: dict[str, int | None], pins: contextlib.AsyncExitStack
) -> dict[str, ModelHandle]:
    return {
        key: await pins.enter_async_context(client.model(key).pinned(version))
        for key, version in versions.items()
    }
