"""PPO as it is written by hand: one process, and one forward pass for all environments a step.

`python lock_step.py TASK SEED` prints JSON. TASK is `uneven`, whose environments step in threads,
or `plain`: CartPole until the last 100 episodes average 475.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import torch
from torch import nn
from training_peers import Watch
from uneven import ENVIRONMENTS, SECONDS, SETTINGS, Uneven

GAMMA, LAMBDA, BATCH = SETTINGS["gamma"], SETTINGS["gae_lambda"], SETTINGS["batch_size"]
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
def collect(players, for_each, actor, critic):
    steps = []
    for _ in range(BATCH // ENVIRONMENTS):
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
    gains = REWARD_SCALE * rewards.float() + GAMMA * ~terminated * critic(after).squeeze(2) - values
    for step in range(len(gains) - 2, -1, -1):
        gains[step] += GAMMA * LAMBDA * ~over[step] * gains[step + 1]
    scaled = (gains - gains.mean()) / (gains.std() + 1e-8)
    return [column.flatten(0, 1) for column in (seen, actions, log_p, scaled, gains + values)]


def update(batch, actor, critic, optimizer):
    for _ in range(SETTINGS["epochs"]):
        for rows in torch.randperm(BATCH).split(SETTINGS["minibatch_size"]):
            seen, actions, log_p, gains, returns = (column[rows] for column in batch)
            ratio = (actor(seen).log_softmax(1).gather(1, actions).ravel() - log_p).exp()
            policy_loss = -torch.minimum(ratio * gains, ratio.clamp(0.8, 1.2) * gains).mean()
            optimizer.zero_grad()
            (policy_loss + nn.functional.mse_loss(critic(seen).ravel(), returns) / 2).backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
            optimizer.step()


def main(task, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    actor, critic, returns, watch = network(2), network(1), [], Watch()
    parameters = nn.ModuleList([actor, critic]).parameters()
    optimizer = torch.optim.Adam(parameters, SETTINGS["learning_rate"], eps=1e-5, fused=True)
    is_uneven = task == "uneven"
    envs = [Uneven() if is_uneven else gymnasium.make("CartPole-v1") for _ in range(ENVIRONMENTS)]
    players = [Player(env, seed * ENVIRONMENTS + n, returns) for n, env in enumerate(envs)]
    for_each = ThreadPoolExecutor(ENVIRONMENTS).map if is_uneven else map
    steps, deadline = 0, time.perf_counter() + SECONDS if is_uneven else np.inf
    while not watch.is_over(returns, steps) and time.perf_counter() < deadline:
        returns.clear()
        update(collect(players, for_each, actor, critic), actor, critic, optimizer)
        steps += BATCH
    print(json.dumps(watch.result() | {"steps_per_second": steps / watch.seconds}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
