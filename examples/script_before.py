"""REINFORCE on CartPole as a plain script: one episode at a time, one row for each forward pass.

script_after.py is the same script on asyncrl. Compare them with `diff`.
"""

import gymnasium
import numpy as np
import torch

net = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
optimizer = torch.optim.Adam(net.parameters(), 0.03)
rng = np.random.default_rng()


def episode(policy):
    env, steps, over = gymnasium.make("CartPole-v1"), [], False
    observation, _ = env.reset()
    while not over:
        action = (policy(observation) + rng.gumbel(size=2)).argmax()
        steps.append((observation, action))
        observation, _, terminated, truncated, _ = env.step(action)
        over = terminated or truncated
    return steps


def update(episodes):
    rows = [(*step, len(steps) - t) for steps in episodes for t, step in enumerate(steps)]
    observations, actions, returns = (torch.tensor(np.array(c)) for c in zip(*rows, strict=True))
    losses = torch.nn.functional.cross_entropy(net(observations), actions, reduction="none")
    optimizer.zero_grad()
    (losses * (returns - returns.float().mean())).mean().backward()
    optimizer.step()
    print(f"mean return {len(rows) / len(episodes):.0f}")


def main():
    def policy(observation):
        return net(torch.from_numpy(observation)).detach().numpy()

    for _ in range(8):
        update([episode(policy) for _ in range(32)])


if __name__ == "__main__":
    main()
