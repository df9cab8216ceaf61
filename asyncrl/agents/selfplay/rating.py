"""`asyncrl rate`: a run's champions play each other as they would in the arena."""

import asyncio
import dataclasses
from typing import Any

import numpy as np

import asyncrl
from asyncrl.agents.elo import rate
from asyncrl.agents.selfplay.league import champions_in
from asyncrl.agents.selfplay.loading import match_of
from asyncrl.agents.selfplay.matches.match import Match
from asyncrl.agents.selfplay.serving import bind_keys

_FIRST_SEED = 1 << 20  # The arena, which chose them, played those from 0.
_LEAST_OPENING = 4  # Greedy players would otherwise repeat a few games.


async def rate_champions(
    config: asyncrl.Config, checkpoint: asyncrl.Checkpoint, games: int
) -> list[dict[str, Any]]:
    """Each champion's Elo. Each pair that meets plays `games` games."""
    opening = max(_LEAST_OPENING, config.settings.opening_moves)
    match = match_of(dataclasses.replace(config.settings, opening_moves=opening))
    paths = champions_in(config.run_dir)
    last = checkpoint.versions["best"]
    versions = [*(version for version in paths if version < last), last]
    server = asyncrl.Server()
    keys = ("one", "other")
    bind_keys(server, config, keys)
    async with server, asyncrl.connect(server) as client:
        one, other = map(client.model, keys)

        async def points_of(first: int, second: int, number: int) -> float:
            for model, version in (one, first), (other, second):
                path = paths.get(version)
                weights = asyncrl.load_weights(path) if path else checkpoint.weights["best"]
                await model.publish(weights)
            seeds = range(_FIRST_SEED + number * games, _FIRST_SEED + (number + 1) * games)
            return sum(await asyncio.gather(*(_share(match, one, other, seed) for seed in seeds)))

        return await rate(versions, games, points_of)


async def _share(
    match: Match, one: asyncrl.ModelHandle, other: asyncrl.ModelHandle, seed: int
) -> float:
    """The points of `one` in one game: 1, ½ or 0.

    With two players, each opening is played twice.
    """
    if match.rules.players == 1:
        lead = await match.arena_game(one, other, seed) - await match.arena_game(other, one, seed)
    elif seed % 2:
        lead = -await match.arena_game(other, one, seed // 2)
    else:
        lead = await match.arena_game(one, other, seed // 2)
    return (1 + float(np.sign(round(lead, 9)))) / 2
