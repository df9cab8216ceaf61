"""Playing evaluation episodes, which enter neither the training data nor its counters."""

import copy
import dataclasses
import math
import statistics
from collections.abc import Mapping
from typing import Any

from asyncrl.agent.actor import Actor
from asyncrl.agent.metrics import Means, Tally
from asyncrl.client.client import Client
from asyncrl.concurrency.tasks import all_of
from asyncrl.config.agents import load_agent
from asyncrl.config.schema import Config

FIRST_SEED = 1 << 30
"""Evaluation actors have the ids from here on, which no training actor reaches."""


async def play_greedily(client: Client, config: Config, actor: Actor) -> float:
    """The evaluation of an agent that defines none."""
    greedy = client.model("policy").method("greedy")
    observation, _ = await actor.env.reset()
    total, over = 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = await actor.env.step(
            await greedy(observation)
        )
        total, over = total + float(reward), terminated or truncated
    return total


async def play_episode(client: Client, config: Config, number: int) -> dict[str, Any]:
    """The figures of evaluation episode `number`, with its return as "return"."""
    evaluate = load_agent(config.agent, config.import_paths).evaluate or play_greedily
    config, tally = copy.copy(config), Tally()
    config.env = dataclasses.replace(config.env, vector=None)
    actor = Actor(FIRST_SEED + number, config, tally)
    try:
        outcome = await evaluate(client, config, actor)
    finally:
        await actor.env.close()
    figures = Means()
    figures.add(outcome if isinstance(outcome, Mapping) else {"return": outcome})
    means = figures.take_means()
    for other in ("episode_return", "mean_return"):
        if other in means:
            means.setdefault("return", means.pop(other))
    return ({"return": tally.returns[-1]} if tally.returns else {}) | means


def sum_up(episodes: list[dict[str, Any]], versions: Mapping[str, int]) -> dict[str, Any]:
    returns = [episode["return"] for episode in episodes if "return" in episode]
    returns = [value for value in returns if math.isfinite(value)]
    others = Means()
    for episode in episodes:
        others.add({name: value for name, value in episode.items() if name != "return"})
    return others.take_means() | {
        "episodes": len(episodes),
        "mean_return": statistics.fmean(returns) if returns else None,
        "std_return": statistics.pstdev(returns) if returns else None,
        "version": version_of(versions),
    }


def version_of(versions: Mapping[str, int]) -> int:
    """The one version that stands for a run: that of "policy", or else the highest."""
    return versions.get("policy", max(versions.values(), default=0))


async def evaluate(
    client: Client, config: Config, versions: Mapping[str, int], episodes: int
) -> dict[str, Any]:
    numbers, results = iter(range(episodes)), {}

    async def play_some() -> None:
        for number in numbers:
            results[number] = await play_episode(client, config, number)

    await all_of(*(play_some() for _ in range(config.rollout.concurrency)))
    return sum_up([results[number] for number in range(episodes)], versions)
