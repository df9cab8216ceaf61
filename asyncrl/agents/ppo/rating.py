"""`asyncrl rate`: the versions in a run's pool play each other."""

import asyncio
from dataclasses import replace
from typing import Any

import numpy as np

import asyncrl
from asyncrl.agents.elo import rate
from asyncrl.agents.ppo.past import SUFFIX, against_the_past, kept_versions
from asyncrl.agents.ppo.players import Player
from asyncrl.agents.ppo.serving import setup
from asyncrl.agents.spaces.teams import key_of
from asyncrl.agents.spaces.views import Conventions, servers_conventions

_FIRST_ACTOR = 1 << 31  # Neither training nor evaluation has played its seeds.


async def rate_champions(
    config: asyncrl.Config, checkpoint: asyncrl.Checkpoint, games: int
) -> list[dict[str, Any]]:
    """The Elo of each version in the pool, and of the last weights.

    Two versions meet in pairs of games with one seed. Each plays the same agent once, while the
    other plays the rest. The version that earns more as that agent wins both games.
    """
    pools = {
        key: pool for key in checkpoint.weights if (pool := kept_versions(config.run_dir, key))
    }
    if not pools:
        raise asyncrl.ConfigError(
            "a run of ppo has earlier versions to rate only with settings.past_opponents"
        )
    config = replace(config, settings=replace(config.settings, past_opponents=1.0))
    last = max(checkpoint.versions[key] for key in pools)
    kept = set.intersection(*map(set, pools.values()))
    versions = [*sorted(version for version in kept if version < last), last]
    server = asyncrl.Server()
    setup(server, config)
    async with server, asyncrl.connect(server) as client:
        conventions = await servers_conventions(client)
        room = asyncio.Semaphore(config.rollout.concurrency)

        async def load(version: int, suffix: str) -> None:
            for key, pool in pools.items():
                is_last = version == last
                weights = (
                    checkpoint.weights[key] if is_last else asyncrl.load_weights(pool[version])
                )
                await client.model(key + suffix).publish(weights)

        async def return_of(seed: int) -> float:
            async with room:
                return await _return_against_the_past(client, config, conventions, seed)

        async def points_of(one: int, other: int, number: int) -> float:
            seeds = range(number * games, number * games + games // 2)
            returns = []
            for lone, rest in (one, other), (other, one):
                await load(lone, "")
                await load(rest, SUFFIX)
                returns.append(await asyncio.gather(*map(return_of, seeds)))
            return float((1 + np.sign(np.subtract(returns[0], returns[1]).round(9))).sum())

        return await rate(versions, games - games % 2, points_of)


async def _return_against_the_past(
    client: asyncrl.Client, config: asyncrl.Config, conventions: Conventions, seed: int
) -> float:
    """Play one game with sampled actions, and return what the lone agent earns."""
    settings = config.settings

    def cast(agents: list[Any]) -> Any:
        lone = agents[seed % len(agents)]
        return against_the_past(lone, lambda agent: key_of(agent, settings.policies))

    actor = asyncrl.Actor(_FIRST_ACTOR + seed, config)
    players: dict[str, Player] = {}
    earned = 0.0
    try:
        async with conventions.seats([actor], settings.masks, cast=cast, once=True) as seats:
            async for ready in seats:
                team = ready.team
                if not team.endswith(SUFFIX):
                    earned += float(ready.completed.rewards.sum())
                if not len(ready.seats):
                    continue
                if team not in players:
                    spaces = seats.spaces(team)
                    players[team] = Player(client.model(team), spaces, settings, conventions)
                players[team].see(ready)
                seats.act(await players[team].choose(seats.count))
    finally:
        await actor.env.close()
    return earned
