"""An actor-critic that plays all of a worker's environments at once, through `asyncrl.Seats`.

Train it with `asyncrl train examples/actor_critic.toml`. It takes Box observations and Discrete
actions. The same code plays single environments and vectors, inline, in threads or in processes.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

import asyncrl

requirements = asyncrl.Requirements(env=True)


@dataclass
class Settings:
    unroll: int = 16
    learning_rate: float = 3e-3
    gamma: float = 0.98
    epochs: int = 6


class Network(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.actor = mlp(observation_space.shape[0], action_space.n)
        self.critic = mlp(observation_space.shape[0], 1)

    def forward(self, observations):
        return self.actor(observations).log_softmax(1)

    def greedy(self, observations):
        return self(observations).argmax(1)


def mlp(inputs, outputs):
    layers = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


def setup(server, config):
    model = asyncrl.TorchModel(Network(*config.spaces()), device="cpu", methods=["greedy"])
    server.bind("policy", model, inline=True)
    server.add_queue("steps", capacity=1 + config.rollout.workers)


async def play_together(client, config, actors):
    policy, queue, rng = client.model("policy"), client.queue("steps"), actors[0].rng
    recorder = asyncrl.Recorder()
    async with asyncrl.Seats(actors, masks=False) as seats:
        while True:
            async with queue.slot() as put:  # It waits here, rather than make stale steps.
                while recorder.steps < config.settings.unroll * seats.agents:
                    ready = await anext(seats)
                    log_p = await policy.many(recorder.see(ready))
                    actions = (log_p + rng.gumbel(size=log_p.shape)).argmax(1)
                    recorder.note({"action": actions, "log_p": log_p})
                    seats.act(actions)
                await put(recorder.take())


def returns_of(steps, last_values, gamma):
    """Each step's discounted return. The value of what followed a sequence stands for the rest."""
    returns = np.zeros_like(steps.rewards)
    lasts = steps.lengths.cumsum() - 1
    later = last_values * ~steps.terminated[lasts]
    for back in range(steps.lengths.max()):
        reaches = steps.lengths > back
        rows = lasts[reaches] - back
        later[reaches] = returns[rows] = (1 - gamma) * steps.rewards[rows] + gamma * later[reaches]
    return returns


async def learn(client, config, learner):
    settings, network = config.settings, Network(*config.spaces())
    optimizer = torch.optim.Adam(network.parameters(), settings.learning_rate, fused=True)
    await learner.keep(network=network, optimizer=optimizer)
    await client.model("policy").publish(network.state_dict())
    while True:
        async with client.queue("steps").taken(1) as (steps,):
            seen, last, notes = asyncrl.to_torch(
                (steps.observations, steps.last_observations, steps.notes)
            )
            with torch.no_grad():
                last_values = network.critic(last)[:, 0].numpy()
                returns = torch.from_numpy(returns_of(steps, last_values, settings.gamma))
                advantages = returns - network.critic(seen)[:, 0]
                advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            for _ in range(settings.epochs):
                change = network(seen) - notes["log_p"]
                ratio = change.gather(1, notes["action"][:, None])[:, 0].exp()
                gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
                loss = (network.critic(seen)[:, 0] - returns).square().mean() - gain.mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            await client.model("policy").publish(network.state_dict())
        await learner.report(loss=loss)
