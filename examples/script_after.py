"""script_before.py on asyncrl: the episodes run at once, and their calls share batches."""

import asyncio

import gymnasium
import numpy as np
import torch

import asyncrl

net = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
optimizer = torch.optim.Adam(net.parameters(), 0.03)
rng = np.random.default_rng()


async def episode(policy):
    env, steps, over = gymnasium.make("CartPole-v1"), [], False
    observation, _ = env.reset()
    while not over:
        action = (await policy(observation) + rng.gumbel(size=2)).argmax()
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


async def main():
    async with asyncrl.Server() as server, asyncrl.connect(server) as client:
        server.bind("policy", asyncrl.TorchModel(net))
        policy = client.model("policy")
        for _ in range(8):
            update(await asyncio.gather(*(episode(policy) for _ in range(32))))
            await policy.publish(net.state_dict())


if __name__ == "__main__":
    asyncio.run(main())
