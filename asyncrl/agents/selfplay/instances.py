"""`asyncrl eval --instances`: tours of the user's own cities."""

import asyncio
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

import asyncrl
from asyncrl.agents.selfplay.games.city_files import read_cities
from asyncrl.agents.selfplay.games.tours import Floats, Tour, order_of
from asyncrl.agents.selfplay.loading import problem_of, rules_of
from asyncrl.agents.selfplay.settings import Settings


async def evaluate_instances(
    client: asyncrl.Client, config: asyncrl.Config, path: Path
) -> tuple[list[dict[str, float]], dict[str, Any]]:
    """Each instance's figures, in the file's own units, and what `--json` adds."""
    settings: Settings = config.settings
    if settings.game != "tsp":
        raise asyncrl.ConfigError(f'--instances is for the game "tsp", not for {settings.game!r}')
    instances = read_cities(path)
    sized = dataclasses.replace(settings, cities=instances.shape[1])
    problem = problem_of(rules_of(sized), sized)
    model, rng = client.model(settings.evaluated), np.random.default_rng(config.seed)
    room = asyncio.Semaphore(config.rollout.concurrency)

    async def solve(cities: Floats) -> tuple[dict[str, float], list[int]]:
        async with room:
            fitted, unit = _in_unit_square(cities)
            start = Tour.of(fitted)
            greedy = await problem.greedy(model, start, rng)
            searched = await problem.searched(model, start, greedy, rng)
            lengths = problem.figures_of(start, greedy, searched)
        return {name: unit * one for name, one in lengths.items()}, order_of(start, searched.moves)

    figures, tours = zip(*await asyncio.gather(*map(solve, instances)), strict=True)
    return list(figures), {"tours": list(tours)}


def _in_unit_square(cities: Floats) -> tuple[Floats, float]:
    """As the network knows them from training, and the length that 1 then stands for."""
    extent = float(np.ptp(cities, axis=0).max())
    if extent > 0.5 and cities.min() >= 0 and cities.max() <= 1:
        return cities, 1.0
    return (cities - cities.min(0)) / (extent or 1.0), extent
