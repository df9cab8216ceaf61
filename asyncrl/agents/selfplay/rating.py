"""`asyncrl rate`: a run's champions play each other as they would in the arena."""

import asyncio
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

import asyncrl
from asyncrl.agents.selfplay.league import champions_in
from asyncrl.agents.selfplay.loading import match_of
from asyncrl.agents.selfplay.matches.match import Match
from asyncrl.agents.selfplay.serving import bind_keys

_FIRST_SEED = 1 << 20  # The arena, which chose them, played those from 0.
_LEAST_OPENING = 4  # Greedy players would otherwise repeat a few games.

_POINTS_PER_NAT = 400 / math.log(10)


async def rate_champions(
    config: asyncrl.Config, checkpoint: asyncrl.Checkpoint, games: int
) -> list[dict[str, Any]]:
    """Each champion's Elo. Each pair that meets plays `games` games."""
    opening = max(_LEAST_OPENING, config.settings.opening_moves)
    match = match_of(dataclasses.replace(config.settings, opening_moves=opening))
    paths = champions_in(config.run_dir)
    last = checkpoint.versions["best"]
    versions = [*(version for version in paths if version < last), last]
    points = np.zeros((len(versions), len(versions)))
    server = asyncrl.Server()
    keys = ("one", "other")
    bind_keys(server, config, keys)
    async with server, asyncrl.connect(server) as client:
        one, other = map(client.model, keys)
        for number, pair in enumerate(pairings(len(versions))):
            for model, place in zip((one, other), pair, strict=True):
                path = paths.get(versions[place])
                weights = asyncrl.load_weights(path) if path else checkpoint.weights["best"]
                await model.publish(weights)
            seeds = range(_FIRST_SEED + number * games, _FIRST_SEED + (number + 1) * games)
            shares = await asyncio.gather(*(_share(match, one, other, seed) for seed in seeds))
            points[pair], points[pair[::-1]] = sum(shares), games - sum(shares)
    played = (points + points.T).sum(1)
    rows = zip(versions, ratings(points), played, strict=True)
    return [{"version": v, "elo": round(float(r), 1), "games": int(n)} for v, r, n in rows]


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


def pairings(players: int) -> Iterator[tuple[int, int]]:
    """Pair each player with those 1, 2, 4, … places later, so there are far fewer than n² pairs."""
    for first in range(players):
        gap = 1
        while first + gap < players:
            yield first, first + gap
            gap *= 2


def ratings(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Elo ratings, with the first at 0. `points[i, j]` is i's wins against j, plus half the draws.

    Each pair that has met gets one more draw, so that winning every game gives a finite rating.
    """
    points = points + 0.5 * (points + points.T > 0)
    games = points + points.T
    strengths = np.zeros(len(points))
    for _ in range(1000):  # Newton's method, in steps that cannot overshoot far
        chances = 1 / (1 + np.exp(strengths - strengths[:, None]))
        surplus = (points - games * chances).sum(1)
        curvature = games * chances * chances.T
        step = np.linalg.solve((np.diag(curvature.sum(1)) - curvature)[1:, 1:], surplus[1:])
        longest = np.abs(step).max(initial=0)
        strengths[1:] += step / max(1, longest)
        if longest < 1e-9:
            break
    return _POINTS_PER_NAT * strengths
