"""PPO's actor: one environment, played in unrolls of a fixed length."""

import time
from typing import Any

import numpy as np

import asyncrl
from asyncrl.agents.observations import Observations, stack_features
from asyncrl.agents.ppo.actions import Actions


async def play(client: asyncrl.Client, config: asyncrl.Config, actor: asyncrl.Actor) -> None:
    policy, unrolls, env = client.model("policy").stamped, client.queue("unrolls"), actor.env
    features_of, actions = Observations(env.observation_space), Actions(env.action_space)
    features = features_of((await env.reset())[0])
    while True:
        await client.call("take_turn")
        started, steps, seen, last_seen = time.monotonic(), [], [], []
        try:
            for left in reversed(range(config.settings.unroll)):
                (action, log_probability), version = await policy(*features)
                observation, reward, terminated, truncated, _ = await env.step(
                    actions.for_env(action)
                )
                seen.append(features)
                features = features_of(observation)
                # Where the episode is cut short, the value of what it saw last stands for the rest.
                cut = not terminated and (truncated or not left)
                if cut:
                    last_seen.append(features)
                steps.append((action, log_probability, float(reward), terminated, cut, version))
                if terminated or truncated:
                    features = features_of((await env.reset())[0])
        except asyncrl.EnvironmentFailed:
            await client.call("give_turns", 1)
            raise
        await unrolls.put(
            _unroll(steps, stack_features(seen + last_seen), time.monotonic() - started)
        )


def _unroll(steps: list[tuple[Any, ...]], features: Any, seconds: float) -> dict[str, Any]:
    """`features` has a row for each step, and then one for each cut."""
    actions, log_probabilities, rewards, terminated, cut, versions = zip(*steps, strict=True)
    return {
        "features": features,
        "actions": np.array(actions),
        "log_probabilities": np.array(log_probabilities),
        "rewards": np.array(rewards, np.float32),
        "terminated": np.array(terminated, bool),
        "cut": np.array(cut, bool),
        "versions": np.array(versions),
        "seconds": seconds,
    }
