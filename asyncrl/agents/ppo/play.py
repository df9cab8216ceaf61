"""PPO's actor: one environment, or one vector of them, played in unrolls of a fixed length."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

import asyncrl
from asyncrl.agents.parts.observations import Observations, stack_features
from asyncrl.agents.ppo.actions import Actions

Unroll = dict[str, Any]
"""Arrays of (environments, steps). "features" has a row for each step, then one for each cut.

Where an episode is cut short, the value of what it saw last stands for the rest.
"""
_FIELDS = ("actions", "log_probabilities", "rewards", "terminated", "cut", "versions")


async def play(client: asyncrl.Client, config: asyncrl.Config, actor: asyncrl.Actor) -> None:
    unrolls_of = _vector_unrolls if config.env.vector else _unrolls
    unrolls = unrolls_of(client.model("policy").stamped, actor.env, config.settings.unroll)
    now = asyncio.get_running_loop().time
    while True:
        await client.call("take_turn")
        started = now()
        try:
            unroll = await anext(unrolls)
        except asyncrl.EnvironmentFailed:
            await client.call("give_turns", 1)
            raise
        await client.queue("unrolls").put(unroll | {"seconds": now() - started})


async def _unrolls(policy: asyncrl.ModelHandle, env: Any, length: int) -> AsyncIterator[Unroll]:
    features_of, actions = Observations(env.observation_space), Actions(env.action_space)
    features = features_of((await env.reset())[0])
    while True:
        steps, seen, last_seen = [], [], []
        for left in reversed(range(length)):
            (action, log_probability), version = await policy(*features)
            observation, reward, terminated, truncated, _ = await env.step(actions.for_env(action))
            seen.append(features)
            features = features_of(observation)
            cut = not terminated and bool(truncated or not left)
            if cut:
                last_seen.append(features)
            steps.append((action, log_probability, float(reward), bool(terminated), cut, version))
            if terminated or truncated:
                features = features_of((await env.reset())[0])
        columns = (np.array([column]) for column in zip(*steps, strict=True))
        yield dict(zip(_FIELDS, columns, strict=True)) | {
            "features": stack_features(seen + last_seen),
            "real": np.ones((1, length), bool),
        }


async def _vector_unrolls(
    policy: asyncrl.ModelHandle, env: Any, length: int
) -> AsyncIterator[Unroll]:
    """The step after an episode's end only resets it, and is not "real"."""
    reader, actions = Observations(env.single_observation_space), Actions(env.single_action_space)
    features = reader.of_batch((await env.reset())[0], env.observation_space)
    resetting = np.zeros((len(features[0]), 1), bool)
    while True:
        steps, seen = [], [features]
        for _ in range(length):
            (action, log_probability), version = await policy.many(*features)
            observation, reward, terminated, truncated, _ = await env.step(actions.for_envs(action))
            features = reader.of_batch(observation, env.observation_space)
            seen.append(features)
            outcome = (np.array(part) for part in (reward, terminated, truncated))
            steps.append((action, log_probability, *outcome, [version]))
        columns = (np.array(column).swapaxes(0, 1) for column in zip(*steps, strict=True))
        unroll: Unroll = dict(zip(_FIELDS, columns, strict=True))
        ended = unroll["terminated"] | unroll["cut"]
        unroll["real"] = ~np.concatenate([resetting, ended[:, :-1]], 1)
        resetting = ended[:, -1:]
        unroll["cut"][:, -1] = True
        cut = unroll["cut"] = unroll["cut"] & ~unroll["terminated"]
        histories = (np.stack(column, 1) for column in zip(*seen, strict=True))
        unroll["features"] = tuple(
            np.concatenate([h[:, :-1].reshape(cut.size, *h.shape[2:]), h[:, 1:][cut]])
            for h in histories
        )
        yield unroll
