"""A greedy episode, through a key's method `greedy`."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any, Literal

from asyncrl.client.client import Client
from asyncrl.client.model import ModelHandle
from asyncrl.rollout.actor import Actor
from asyncrl.rollout.seats.seats import Seats
from asyncrl.rollout.seats.teams import Ready


async def play_greedily(
    client: Client,
    actor: Actor,
    *,
    team_of: Callable[[Any], str] | None = None,
    masks: bool | Literal["paired"] = False,
    memory: bool = False,
) -> None:
    """Play one episode. Each team is played by the key of its name.

    The call is `greedy(observation)`, or with `masks` it is `greedy(observation, mask)`. With
    `memory` it is `greedy(observation, mask, state)`, which gives the action and the next state.
    The environment counts the return.
    """
    states: dict[int, Any] = {}

    @functools.cache
    def greedy_of(key: str) -> ModelHandle:
        return client.model(key).method("greedy")

    async def choose(ready: Ready, row: int) -> Any:
        greedy = greedy_of(ready.team)
        observation = ready.observations[row]
        mask = None if ready.masks is None else ready.masks[row]
        if masks == "paired":
            observation, mask = observation
        if not memory:
            return await (greedy(observation, mask) if masks else greedy(observation))
        seat = int(ready.seats[row])
        state = None if ready.first[row] else states[seat]
        action, states[seat] = await greedy(observation, mask, state)
        return action

    async with Seats([actor], team_of=team_of, masks=masks, stack=False, once=True) as seats:
        async for ready in seats:
            chosen = [choose(ready, row) for row in range(len(ready.seats))]
            seats.act([await chosen[0]] if len(chosen) == 1 else await asyncio.gather(*chosen))
