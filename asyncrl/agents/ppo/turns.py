"""Holding actors back, so that their steps are fresh when the learner gets to them.

A full queue alone would not: each waiting actor would hold a finished unroll, growing stale.
"""

import asyncio

import asyncrl


def unrolls_per_batch(config: asyncrl.Config) -> int:
    return max(1, config.settings.batch_size // (config.settings.unroll * (config.env.vector or 1)))


def turns_in_play(config: asyncrl.Config) -> int:
    """Unrolls that may be under way: the next batch's, and one more if it can be that late."""
    return unrolls_per_batch(config) * (2 if config.settings.max_lag > 1 else 1)


class Turns:
    """On the server. An actor takes a turn for each unroll, and the learner gives them back."""

    def __init__(self) -> None:
        self._free = asyncio.Semaphore(0)

    async def take(self) -> None:
        await self._free.acquire()

    async def give(self, count: int) -> None:
        for _ in range(count):
            self._free.release()

    async def top_up(self, count: int) -> int:
        """Replace turns that seem lost, unless there are free ones that no actor has taken."""
        count = max(0, count) if self._free.locked() else 0
        await self.give(count)
        return count

    async def reset(self, count: int) -> None:
        """For a learner that starts, and cannot know what an earlier one gave."""
        while not self._free.locked():
            await self._free.acquire()
        await self.give(count)
