"""Clone recorded play into ppo's network, and go on from there with reinforcement learning.

    python examples/demonstrations.py

It writes cloned.safetensors, which the command line takes too:

    asyncrl train cartpole --init-from cloned.safetensors
"""

import asyncio
import tempfile

import gymnasium
import numpy as np
import torch
from torch import nn

import asyncrl


def teacher(observation):
    """It stands in for a person: push the cart to where the pole is falling."""
    position, speed, angle, spin = observation
    return int(0.1 * position + 0.3 * speed + 3 * angle + spin > 0)


def demonstrations(episodes):
    """The observations, the actions, and the mean return."""
    env, steps = gymnasium.make("CartPole-v1"), []
    for seed in range(episodes):
        (observation, _), is_over = env.reset(seed=seed), False
        while not is_over:
            steps.append((observation, action := teacher(observation)))
            observation, _, terminated, truncated, _ = env.step(action)
            is_over = terminated or truncated
    observations, actions = (torch.tensor(np.array(column)) for column in zip(*steps, strict=True))
    return observations, actions, len(steps) / episodes


def cloned(observations, actions):
    """Weights for ppo's actor, and for the normaliser in front of it. The critic has none."""
    actor = nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
    )
    mean, variance = observations.mean(0), observations.var(0)
    inputs = (observations - mean) / variance.sqrt()
    optimizer = torch.optim.Adam(actor.parameters(), 3e-3)
    for rows in torch.randint(len(actions), (300, 256)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(actor(inputs[rows]), actions[rows]).backward()
        optimizer.step()
    moments = {"mean": mean, "variance": variance, "count": torch.tensor(float(len(actions)))}
    normaliser = {f"encoder.moments.{name}": value for name, value in moments.items()}
    return actor.state_dict(prefix="actor.") | normaliser


def return_after_ppo(init_from):
    changes = {"stop.env_steps": 4000, "rollout.concurrency": 4, "settings.learning_rate": 3e-4}
    with tempfile.TemporaryDirectory() as run:
        config = asyncrl.load_config("cartpole", changes)
        summary = asyncio.run(asyncrl.train(config, run, init_from=init_from, serial=True))
    return summary["mean_return"]


if __name__ == "__main__":
    torch.manual_seed(0)
    observations, actions, teachers_return = demonstrations(episodes=10)
    asyncrl.save_weights(cloned(observations, actions), "cloned.safetensors")
    print(f"The teacher: {teachers_return:.0f}")
    print(f"4,000 steps of ppo, from nothing: {return_after_ppo(None):.0f}")
    print(f"4,000 steps of ppo, from the clone: {return_after_ppo('cloned.safetensors'):.0f}")
