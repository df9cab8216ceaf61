"""An evaluation episode of ppo or dqn, through the served method `greedy`. No torch."""

import asyncio
import functools
from typing import Any

import asyncrl
from asyncrl.agents.parts.conventions import servers_conventions
from asyncrl.agents.parts.teams import keys_by_agent


async def evaluate(client: asyncrl.Client, config: asyncrl.Config, actor: asyncrl.Actor) -> None:
    """The environment counts the returns."""
    has_memory = bool((await servers_conventions(client)).state_size)
    states: dict[int, Any] = {}

    @functools.cache
    def greedy_of(key: str) -> asyncrl.ModelHandle:
        return client.model(key).method("greedy")

    async def choose(ready: asyncrl.Ready, row: int) -> Any:
        greedy = greedy_of(ready.team)
        mask = None if ready.masks is None else ready.masks[row]
        if not has_memory:
            return await greedy(ready.observations[row], mask)
        seat = int(ready.seats[row])
        state = None if ready.first[row] else states[seat]
        action, states[seat] = await greedy(ready.observations[row], mask, state)
        return action

    team_of, masks = keys_by_agent(config), config.settings.masks
    async with asyncrl.Seats(
        [actor], team_of=team_of, masks=masks, stack=False, once=True
    ) as seats:
        async for ready in seats:
            chosen = [choose(ready, row) for row in range(len(ready.seats))]
            seats.act([await chosen[0]] if len(chosen) == 1 else await asyncio.gather(*chosen))
