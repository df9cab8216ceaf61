"""The learner's end of the queue of unrolls, which gives it batches of fresh steps.

A group of actors needs a slot in the queue "unrolls" before it plays an item, and an item keeps its
room until the weights that were trained on it are published. So the queue's capacity is how far
play may run ahead of learning. It starts at two batches. It grows while the learner waits for items
and actors wait for slots, and shrinks when items pile up or come too late.

A worker that hangs keeps its slots, and could keep them all. So if nothing comes for far longer
than usual while other actors wait for a slot, the room that is stuck is made up for.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

import asyncrl
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.ppo.unrolls import (
    SHORTEST_UNROLL,
    Item,
    Unroll,
    batches_per_item,
    group_sizes,
    joined,
)

_STUCK_SECONDS = 5.0  # at least
_STUCK_FACTOR = 3  # times the last wait for items
_SLACK = 1 / 16
"""The share by which a batch may miss its size, rather than wait for an item or leave a crumb."""


class _Piece(NamedTuple):
    """One key's steps of an item, as far as they have not been trained on."""

    key: str
    unroll: Unroll
    begun_at: int


class UnrollQueue:
    """Close it to give back the room that it holds."""

    def __init__(self, client: asyncrl.Client, config: asyncrl.Config, agents: int = 1) -> None:
        """`agents` is how many begin a game."""
        settings: Settings = config.settings
        self.dropped_steps = 0
        self._settings = settings
        self._least_steps = settings.batch_size * (1 - _SLACK)
        self._in_hand: list[list[_Piece]] = []
        """By item, from the oldest."""
        per_actor = config.env.vector or agents
        seats = per_actor * max(group_sizes(config, config.rollout.concurrency, per_actor))
        self._item_steps = float(seats * settings.unroll)
        """The mean of the last ones. Other workers may have other groups, and any may end early."""
        self._room = Capacity(client, settings, seats)

    async def aclose(self) -> None:
        await self._room.release()

    async def next_batch(self, versions: Mapping[str, int]) -> dict[str, Unroll]:
        """By key, and at most `max_lag` versions old. Publish the last batch's weights first."""
        if self._steps_in_hand() < self._least_steps:
            await self._room.renew(self._items_for(self._least_steps))
        while (missing := self._least_steps - self._steps_in_hand()) > 0:
            items = await self._room.take(self._items_for(missing))
            self._item_steps = sum(self._admit(item, versions) for item in items) / len(items)
        pieces = self._cut_batch(versions)
        keys = dict.fromkeys(piece.key for piece in pieces)
        return {key: joined([p.unroll for p in pieces if p.key == key]) for key in keys}

    def _items_for(self, steps: float) -> int:
        return math.ceil(steps / self._item_steps)

    def _steps_in_hand(self) -> int:
        return sum(map(_steps_of, self._in_hand))

    def _admit(self, sent: Item, versions: Mapping[str, int]) -> int:
        """Keep what is fresh of an item. Returns the steps that it had."""
        pieces = [
            _Piece(key, Unroll(*unroll), sent.begun_at.get(key, versions[key]))
            for key, unroll in sent.unrolls.items()
        ]
        fresh = [p for p in pieces if versions[p.key] - p.begun_at <= self._settings.max_lag]
        self.dropped_steps += _steps_of(pieces) - _steps_of(fresh)
        if fresh:
            self._in_hand.append(fresh)
        else:
            self._room.note_a_late_item()
        return _steps_of(pieces)

    def _cut_batch(self, versions: Mapping[str, int]) -> list[_Piece]:
        """The oldest steps. Those that one more version would make too old come along."""
        settings = self._settings
        missing = max(settings.batch_size, _steps_of(self._in_hand[0]) / batches_per_item(settings))
        crumb = _SLACK * settings.batch_size
        batch: list[_Piece] = []
        rest: list[list[_Piece]] = []
        for item in self._in_hand:
            steps = _steps_of(item)
            is_last_chance = any(versions[p.key] - p.begun_at >= settings.max_lag for p in item)
            fits = is_last_chance or steps <= missing + crumb
            taken, left = (item, []) if fits else _split(item, max(0, missing) / steps)
            if not (batch or taken):  # One sequence is far longer than a batch.
                taken, left = item, []
            batch += taken
            missing -= _steps_of(taken)
            if left:
                rest.append(left)
        self._in_hand = rest
        return batch


def _steps_of(pieces: list[_Piece]) -> int:
    return sum(piece.unroll.steps for piece in pieces)


def _split(item: list[_Piece], share: float) -> tuple[list[_Piece], list[_Piece]]:
    parts: tuple[list[_Piece], list[_Piece]] = [], []
    for piece in item:
        for part, unroll in zip(parts, piece.unroll.split(share), strict=True):
            if unroll.steps:
                part.append(piece._replace(unroll=unroll))
    return parts


class Capacity:
    """The queue's capacity, in items, and the part of it that the learner holds."""

    def __init__(self, client: asyncrl.Client, settings: Settings, seats: int) -> None:
        """`seats` is how many play one item."""
        self._client = client
        self._queue = client.queue("unrolls")
        self._held = contextlib.AsyncExitStack()
        self._taken = 0
        self._batches = 2 if settings.max_lag > 1 else 1
        """The least room: for the next batch, and for one more if that can be so late."""
        self._most = 0
        if settings.max_lag > 2:
            shortest_item = seats * min(settings.unroll, SHORTEST_UNROLL)
            self._most = settings.max_lag * settings.batch_size // shortest_item
        self._room = 0
        self._stuck_room = 0
        """Added to the room, for the slots that seem never to be filled."""
        self._patience = _STUCK_SECONDS
        self._capacity: int | None = None
        self._late_items = 0
        self._renewals_ahead = 0
        """For how many renewals in a row the next batch has been waiting."""

    async def renew(self, per_batch: int) -> None:
        """Fit the capacity to the queue's state, and give back the room of the used items."""
        least = self._batches * per_batch
        if self._taken and least < self._most:
            self._room += await self._change(per_batch)
        self._room = max(least, min(self._room, self._most))
        self._late_items = 0
        await self._resize(self._room)
        await self.release()

    async def release(self) -> None:
        self._taken = 0
        await self._held.aclose()

    async def take(self, count: int) -> list[Item]:
        self._taken += count
        async with self._with_room(max(self._room, self._taken)):
            return await self._held.enter_async_context(self._queue.taken(count))

    def note_a_late_item(self) -> None:
        self._late_items += 1
        self._stuck_room = max(0, self._stuck_room - 1)

    async def _change(self, per_batch: int) -> int:
        queue = (await self._client.stats())["queues"]["unrolls"]
        spare = queue["size"] - per_batch
        self._renewals_ahead = self._renewals_ahead + 1 if spare >= 0 else 0
        if self._late_items:
            return -self._late_items
        if spare < 0:  # Some of those who wait are about to get the room that the learner holds.
            return min(max(0, queue["waiting_puts"] - self._taken), per_batch)
        # Actors in step deliver in bursts, so a pile counts only once it has lasted.
        return -spare if self._renewals_ahead * per_batch > self._room else 0

    @contextlib.asynccontextmanager
    async def _with_room(self, room: int) -> AsyncIterator[None]:
        """For a wait for items."""
        await self._resize(room)
        clock = asyncio.get_running_loop().time
        started = clock()
        watching = asyncio.create_task(self._make_up_for_stuck_slots(room))
        try:
            yield
        finally:
            watching.cancel()
        self._patience = max(_STUCK_SECONDS, _STUCK_FACTOR * (clock() - started))

    async def _make_up_for_stuck_slots(self, room: int) -> None:
        last_size = None
        pause = self._patience / 2
        while True:
            await asyncio.sleep(pause)
            with contextlib.suppress(asyncrl.Disconnected):  # The wait for items raises it.
                queue = (await self._client.stats())["queues"]["unrolls"]
                if queue["size"] == last_size and queue["waiting_puts"]:
                    self._stuck_room += min(queue["waiting_puts"], room)
                    await self._resize(room)
                    pause *= 2  # The environments may only be slow.
                last_size = queue["size"]

    async def _resize(self, room: int) -> None:
        capacity = room + self._stuck_room
        if capacity != self._capacity:
            self._capacity = None  # unknown, if this is cancelled or refused
            # The learner that this one replaces may still wait for more than that, for a moment.
            with contextlib.suppress(asyncrl.RequestError):
                await self._queue.resize(capacity)
                self._capacity = capacity
