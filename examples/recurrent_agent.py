"""A whole agent in one file: a recurrent policy with action masks, trained by REINFORCE."""

from dataclasses import dataclass

import numpy as np
import torch

import asyncrl

DOORS, STEPS, WIDTH = 3, 4, 32


@dataclass
class Settings:
    learning_rate: float = 0.01
    episodes_per_update: int = 64


class Recall:
    """Shows a door once. The player may only wait (the last action) until it must open one."""

    def reset(self, seed=None):
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._door, self._left = self._rng.integers(DOORS), STEPS
        return np.eye(DOORS, dtype=np.float32)[self._door], self._info()

    def step(self, action):
        self._left -= 1
        reward = float(action == self._door)
        return np.zeros(DOORS, np.float32), reward, not self._left, False, self._info()

    def _info(self):
        return {"mask": np.array([self._left == 1] * DOORS + [self._left > 1])}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = torch.nn.GRUCell(DOORS, WIDTH), torch.nn.Linear(WIDTH, DOORS + 1)

    def forward(self, observation, mask, memory):
        memory = self.cell(observation, memory)
        return self.head(memory).masked_fill(~mask, -1e9), memory


def setup(server, config):
    server.bind("policy", asyncrl.TorchModel(Net(), device=config.server.device))
    server.add_queue("episodes", config.settings.episodes_per_update)


async def run_episode(client, actor, noise):
    """The memory is a local variable, and travels with each call."""
    (observation, info), memory = await actor.env.reset(), np.zeros(WIDTH, np.float32)
    steps, over = [], False
    while not over:
        logits, memory = await client.model("policy")(observation, info["mask"], memory)
        action = (logits + noise * actor.rng.gumbel(size=len(logits))).argmax()
        steps.append((observation, info["mask"], action))
        observation, reward, over, _, info = await actor.env.step(action)
    return [*map(np.array, zip(*steps, strict=True)), reward]


async def play(client, config, actor):
    await client.queue("episodes").put(await run_episode(client, actor, noise=1))


async def evaluate(client, config, actor):
    return (await run_episode(client, actor, noise=0))[-1]


async def learn(client, config, learner):
    net = Net()
    optimizer = torch.optim.Adam(net.parameters(), config.settings.learning_rate)
    await learner.keep(net=net, optimizer=optimizer)
    while True:
        await client.model("policy").publish(net.state_dict())
        await learner.report()
        episodes = await client.queue("episodes").get_many(config.settings.episodes_per_update)
        columns = [np.array(column) for column in zip(*episodes, strict=True)]
        observations, masks, actions, rewards = asyncrl.to_torch(columns)
        memory, losses = None, 0
        for t in range(STEPS):
            logits, memory = net(observations[:, t], masks[:, t], memory)
            losses += torch.nn.functional.cross_entropy(logits, actions[:, t], reduction="none")
        optimizer.zero_grad()
        (losses * (rewards - rewards.mean())).mean().backward()
        optimizer.step()
