"""Path planning's actor, which takes episodes as jobs."""

import math
from typing import Any

import numpy as np

import asyncrl
from asyncrl.agents.pathplan.baselines import greedy_walk, random_walk, variance_walk
from asyncrl.agents.pathplan.settings import Settings
from asyncrl.agents.pathplan.views import view_of
from asyncrl.agents.pathplan.world import Walk, World, draw_parameters, world_of

_FIELDS = ("nodes", "at", "allowed", "memory", "action", "log_probability", "value", "reward")
_RAGGED = "nodes", "allowed"


async def play(client: asyncrl.Client, config: asyncrl.Config, actor: asyncrl.Actor) -> None:
    settings: Settings = config.settings

    async def episode(model: asyncrl.ModelHandle, number: int, parameters: Any) -> Any:
        world = world_of(parameters, settings)
        walk, steps = await follow_policy(model, world, settings, actor.rng)
        if settings.picture_every and number % settings.picture_every == 0:
            from asyncrl.agents.pathplan.picture import draw  # matplotlib is slow to import.

            await client.call("save_picture", number, draw(world, walk))
        actor.report(steps=len(steps), episode_return=sum(step[-1] for step in steps))
        columns = zip(_FIELDS, zip(*steps, strict=True), strict=True)
        experience = {name: rows if name in _RAGGED else np.array(rows) for name, rows in columns}
        return experience, _metrics(world, walk)

    await asyncrl.work_episodes(client, episode, worker=actor.id)


async def evaluate(
    client: asyncrl.Client, config: asyncrl.Config, actor: asyncrl.Actor
) -> dict[str, float]:
    settings: Settings = config.settings
    world = world_of(draw_parameters(settings, actor.rng), settings, evaluates=True)
    walk, steps = await follow_policy(client.model("policy"), world, settings, None)
    return {
        "return": sum(step[-1] for step in steps),
        "mean_trace": world.trace(walk),
        "random_trace": world.trace(random_walk(world, actor.rng)),
        "greedy_trace": world.trace(greedy_walk(world)),
        "variance_trace": world.trace(variance_walk(world)),
    }


async def follow_policy(
    model: asyncrl.ModelHandle, world: World, settings: Settings, rng: np.random.Generator | None
) -> tuple[Walk, list[tuple[Any, ...]]]:
    """Without `rng`, moves are greedy."""
    walk = world.start
    view = view_of(world, settings)
    steps = []
    memory = np.zeros((2, settings.width), np.float32)
    trace = world.trace(walk)
    while len(moves := world.moves(walk)):
        sight = view.look(walk, moves)
        inputs = sight.features, sight.at, sight.allowed, memory
        log_probabilities, value, memory = await model(*inputs)
        noise = 0 if rng is None else rng.gumbel(size=len(sight.nodes))
        action = int((log_probabilities + noise).argmax())
        walk = world.move(walk, int(sight.nodes[action]))
        before = trace
        trace = world.trace(walk)
        reward = world.reward(walk, before, trace)
        steps.append((*inputs, action, log_probabilities[action], value, reward))
    return walk, steps


def _metrics(world: World, walk: Walk) -> dict[str, float]:
    truth = world.field(world.grid)
    mean = walk.belief.mean[len(world.nodes) :]
    errors = (truth - mean)[world.interest(walk)[len(world.nodes) :]]
    return {
        "trace": world.trace(walk),
        "budget_left": walk.budget,
        "error_where_interesting": math.sqrt(np.square(errors).mean()) if len(errors) else math.nan,
    }
