"""PPO as it is written by hand: one process, and one forward pass for all environments a step.

It plays CartPole. The uneven simulators step in threads, and each step waits for the slowest.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn
from training_tasks import Uneven

REWARD_SCALE = 0.1


def network(outputs):
    hidden = nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, outputs))


class Player:
    def __init__(self, env, seed, returns):
        self._env, self._returns, self._total = env, returns, 0.0
        self.observation, _ = env.reset(seed=seed)

    def step(self, action):
        self.observation, reward, terminated, truncated, _ = self._env.step(action)
        outcome = self.observation, reward, terminated, terminated or truncated
        self._total += reward
        if terminated or truncated:
            self._returns.append(self._total)
            self.observation, self._total = self._env.reset()[0], 0.0
        return outcome


@torch.no_grad()
def collect(players, for_each, actor, critic, settings):
    gamma, gae_lambda = settings["gamma"], settings["gae_lambda"]
    steps = []
    for _ in range(settings["batch_size"] // len(players)):
        seen = torch.from_numpy(np.array([player.observation for player in players]))
        log_p = actor(seen).log_softmax(1)
        actions = log_p.exp().multinomial(1)
        outcomes = zip(*for_each(Player.step, players, actions.ravel().tolist()), strict=True)
        outcomes = [torch.from_numpy(np.array(column)) for column in outcomes]
        steps.append((seen, actions, log_p.gather(1, actions).ravel(), *outcomes))
    seen, actions, log_p, after, rewards, terminated, over = map(
        torch.stack, zip(*steps, strict=True)
    )
    values = critic(seen).squeeze(2)
    gains = REWARD_SCALE * rewards.float() + gamma * ~terminated * critic(after).squeeze(2) - values
    for step in range(len(gains) - 2, -1, -1):
        gains[step] += gamma * gae_lambda * ~over[step] * gains[step + 1]
    scaled = (gains - gains.mean()) / (gains.std() + 1e-8)
    return [column.flatten(0, 1) for column in (seen, actions, log_p, scaled, gains + values)]


def update(batch, actor, critic, optimizer, settings):
    for _ in range(settings["epochs"]):
        for rows in torch.randperm(settings["batch_size"]).split(settings["minibatch_size"]):
            seen, actions, log_p, gains, returns = (column[rows] for column in batch)
            ratio = (actor(seen).log_softmax(1).gather(1, actions).ravel() - log_p).exp()
            policy_loss = -torch.minimum(ratio * gains, ratio.clamp(0.8, 1.2) * gains).mean()
            optimizer.zero_grad()
            (policy_loss + nn.functional.mse_loss(critic(seen).ravel(), returns) / 2).backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
            optimizer.step()


def train(task, seed, watch):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    actor, critic, returns = network(2), network(1), []
    parameters = nn.ModuleList([actor, critic]).parameters()
    optimizer = torch.optim.Adam(parameters, task.settings["learning_rate"], eps=1e-5, fused=True)
    players = [Player(task.make(), seed * task.count + n, returns) for n in range(task.count)]
    for_each = ThreadPoolExecutor(task.count).map if task.make is Uneven else map
    steps = 0
    while not watch.is_over(steps, returns):
        returns.clear()
        batch = collect(players, for_each, actor, critic, task.settings)
        update(batch, actor, critic, optimizer, task.settings)
        steps += task.settings["batch_size"]
