"""The learner's supply of fresh unrolls.

An actor needs a slot in the queue "unrolls" before it plays one, and a batch keeps its room until
the weights that were trained on it are published. So the queue's capacity is how far play may run
ahead of learning. It starts at two batches. It grows while the learner waits for unrolls and actors
wait for slots, and shrinks when unrolls pile up or come too late.
"""

import contextlib
import math
from collections.abc import AsyncIterator

import asyncrl
from asyncrl.agents.ppo.play import SHORTEST_UNROLL, Unroll
from asyncrl.agents.ppo.settings import Settings


def unrolls_per_batch(config: asyncrl.Config) -> int:
    return max(1, config.settings.batch_size // (config.settings.unroll * (config.env.vector or 1)))


def least_room(config: asyncrl.Config) -> int:
    """The next batch's unrolls, and one more batch's if those can be that late."""
    return unrolls_per_batch(config) * (2 if config.settings.max_lag > 1 else 1)


class Supply:
    def __init__(self, client: asyncrl.Client, config: asyncrl.Config) -> None:
        settings: Settings = config.settings
        self.dropped_steps = 0
        self._client = client
        self._queue = client.queue("unrolls")
        self._max_lag = settings.max_lag
        self._count = unrolls_per_batch(config)
        """How many unrolls the last batch took. Actors may end theirs early."""
        self._batch_steps = self._count * settings.unroll * (config.env.vector or 1)
        self._room = self._least_room = self._most_room = least_room(config)
        if settings.max_lag > 2:
            shortest = min(settings.unroll, SHORTEST_UNROLL)
            self._most_room = settings.max_lag * self._count * settings.unroll // shortest
        self._capacity = 0
        self._dropped_unrolls = 0
        self._updates_ahead = 0
        """For how many updates in a row the next batch has been waiting."""

    @contextlib.asynccontextmanager
    async def batch(self, version: int) -> AsyncIterator[list[Unroll]]:
        """Unrolls whose every step is at most `max_lag` versions behind `version`."""
        fresh: list[Unroll] = []
        steps = taken = self._dropped_unrolls = 0
        async with contextlib.AsyncExitStack() as held:
            while (missing := self._batch_steps - steps) > 0:
                count = math.ceil(self._count * missing / self._batch_steps)
                taken += count
                await self._resize(max(self._room, taken))
                for unroll in await held.enter_async_context(self._queue.taken(count)):
                    if version - unroll["versions"].min() <= self._max_lag:
                        fresh.append(unroll)
                        steps += unroll["real"].size
                    else:
                        self._dropped_unrolls += 1
                        self.dropped_steps += unroll["real"].size
            self._count = max(1, len(fresh) * self._batch_steps // steps)
            yield fresh
            await self._resize(self._room)

    async def fit_room(self) -> None:
        """Call it at the end of an update, while its batch is still held."""
        if self._least_room == self._most_room:
            return
        queue = (await self._client.stats())["queues"]["unrolls"]
        spare = queue["size"] - self._count
        self._updates_ahead = self._updates_ahead + 1 if spare >= 0 else 0
        room = self._room
        if self._dropped_unrolls:
            room -= self._dropped_unrolls
        elif spare < 0:
            room += min(queue["waiting_puts"], self._count)
        elif self._updates_ahead * self._count > room:  # Actors in step deliver in bursts.
            room -= spare
        self._room = min(max(room, self._least_room), self._most_room)

    async def _resize(self, capacity: int) -> None:
        if capacity != self._capacity:
            await self._queue.resize(capacity)
            self._capacity = capacity
