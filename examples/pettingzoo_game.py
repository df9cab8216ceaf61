"""PettingZoo's tic-tac-toe with a key for each player, of whom the first learns."""

import asyncio

import numpy as np
import torch
from pettingzoo.classic.tictactoe import tictactoe

import asyncrl

rng = np.random.default_rng(0)


class Policy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(18, 9)

    def forward(self, observation, action_mask):
        return self.layer(observation.flatten(1).float()).masked_fill(action_mask == 0, -1e9)


async def game(client, env):
    env.reset()
    moves, results = [], {}
    for player in env.agent_iter():
        seen, results[player], terminated, truncated, _ = env.last()
        action = None
        if not (terminated or truncated):
            action = (await client.model(player)(**seen) + rng.gumbel(size=9)).argmax()
            if player == "player_1":
                moves.append((seen["observation"], seen["action_mask"], action))
        env.step(action)
    return [(*move, results["player_1"]) for move in moves]


async def main():
    torch.manual_seed(0)
    envs = [tictactoe.env() for _ in range(64)]
    nets = {player: Policy() for player in envs[0].possible_agents}
    optimizer = torch.optim.Adam(nets["player_1"].parameters(), 0.1)
    async with asyncrl.Server() as server, asyncrl.connect(server) as client:
        for player, net in nets.items():
            server.bind(player, asyncrl.TorchModel(net))
        for _ in range(15):
            games = await asyncio.gather(*(game(client, env) for env in envs))
            columns = zip(*(move for moves in games for move in moves), strict=True)
            boards, masks, actions, results = asyncrl.to_torch([np.array(c) for c in columns])
            logits = nets["player_1"](boards, masks)
            losses = torch.nn.functional.cross_entropy(logits, actions, reduction="none")
            optimizer.zero_grad()
            (losses * (results - results.float().mean())).mean().backward()
            optimizer.step()
            await client.model("player_1").publish(nets["player_1"].state_dict())
            print(f"player_1 wins {np.mean([moves[0][-1] > 0 for moves in games]):.2f}")


if __name__ == "__main__":
    asyncio.run(main())
