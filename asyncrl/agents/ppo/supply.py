"""The learner's supply of fresh unrolls."""

import asyncio
from typing import Any

import asyncrl
from asyncrl.agents.ppo.turns import turns_in_play, unrolls_per_batch

_PATIENCE_SECONDS = 2.0


class Supply:
    """Gives out as many turns as the learner has used, and replaces those of dead workers."""

    def __init__(self, client: asyncrl.Client, config: asyncrl.Config) -> None:
        self.dropped_steps = 0
        self._client = client
        self._config = config
        self._slowest = 0.0
        self._surplus = 0
        """Turns that were given up for lost. If they come back late, they are not given again."""

    async def open(self) -> None:
        await self._client.call("reset_turns", turns_in_play(self._config))

    async def batch(self, version: int) -> list[dict[str, Any]]:
        """Unrolls whose every step is at most `max_lag` versions behind `version`."""
        fresh: list[dict[str, Any]] = []
        while missing := unrolls_per_batch(self._config) - len(fresh):
            unrolls = await self._get(missing)
            self._slowest = max(0.9 * self._slowest, *(unroll["seconds"] for unroll in unrolls))
            usable = [
                u for u in unrolls if version - u["versions"].min() <= self._config.settings.max_lag
            ]
            fresh += usable
            if stale := len(unrolls) - len(usable):
                self.dropped_steps += stale * unrolls[0]["real"].size
                retired = min(stale, self._surplus)
                self._surplus -= retired
                await self._client.call("give_turns", stale - retired)
        return fresh

    async def used(self, count: int) -> None:
        await self._client.call("give_turns", count)

    async def _get(self, count: int) -> list[dict[str, Any]]:
        getting = asyncio.create_task(self._client.queue("unrolls").get_many(count))
        try:
            queued = -1
            while True:
                await asyncio.wait([getting], timeout=_PATIENCE_SECONDS + 2 * self._slowest)
                if getting.done():
                    return getting.result()
                stats = await self._client.stats()
                before, queued = queued, stats["queues"]["unrolls"]["size"]
                if queued == before:
                    self._surplus += await self._client.call("top_up_turns", count - queued)
        finally:
            getting.cancel()
