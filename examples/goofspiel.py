"""Rollout search on OpenSpiel's Goofspiel, where both players bid a card at once.

The policy and the value head are on two servers. Needs the extra [spiel].
"""

import asyncio

import numpy as np
import pyspiel
import torch
from open_spiel.python.observation import make_observation

import asyncrl
from asyncrl.search import rollouts

CARDS = 5
GAME = pyspiel.load_game("goofspiel", {"num_cards": CARDS, "points_order": "descending"})


class Goofspiel:
    """The `asyncrl.search.Game` of an OpenSpiel state."""

    def copy(self, state):
        return state.clone()

    def encode(self, state):
        return np.float32([state.observation_tensor(player) for player in (0, 1)])

    def legal(self, state):
        return np.array([state.legal_actions_mask(player) for player in (0, 1)], bool)

    def step(self, state, moves):
        state.apply_actions(moves)
        return True

    def outcome(self, state):
        return (1 + np.array(state.returns())) / 2 if state.is_terminal() else None

    def scores(self, state):
        observation = make_observation(GAME)
        observation.set_from(state, 0)
        return observation.dict["point_totals"].argmax(1)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(GAME.observation_tensor_size(), CARDS + 1)

    def forward(self, observations):
        outputs = self.layer(observations)
        return outputs[..., 1:], outputs[..., 0].softmax(1)

    def value(self, observations):
        return self(observations)[1]


async def main():
    async with asyncrl.Server() as policies, asyncrl.Server() as values:
        policies.bind("policy", asyncrl.TorchModel(Net()))
        values.bind("value", asyncrl.TorchModel(Net(), methods=["value"]))
        async with asyncrl.connect([policies, values]) as client:
            estimates = await rollouts(
                Goofspiel(),
                GAME.new_initial_state(),
                [{0: card} for card in range(CARDS)],
                client.model("policy"),
                np.random.default_rng(0),
                value=client.model("value").method("value"),
                copies=100,
                depth=2,
                temperature=0.75,
                top_p=0.95,
                accumulate=0.1,
                mix=0.5,
            )
    for card, (mine, _) in enumerate(estimates.values, 1):
        print(f"bid {card}: {mine:.2f}")
    print({phase: round(seconds, 3) for phase, seconds in estimates.seconds.items()})


if __name__ == "__main__":
    asyncio.run(main())
