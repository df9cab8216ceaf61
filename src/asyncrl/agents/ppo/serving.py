"""What PPO puts on the server."""

import asyncrl
from asyncrl.agents.ppo.network import Network, spaces_of
from asyncrl.agents.ppo.turns import Turns


def setup(server: asyncrl.Server, config: asyncrl.Config) -> None:
    observations, actions = spaces_of(config)
    network = Network(observations, actions, config.settings)
    server.bind(
        "policy",
        asyncrl.TorchModel(network, device=config.server.device, methods=["greedy"]),
        max_batch=1024,
        collate={"greedy": observations.collate},
        split={"greedy": actions.split},
    )
    server.add_queue("unrolls", capacity=config.settings.turns)
    turns = Turns()
    server.expose("take_turn", turns.take)
    server.expose("give_turns", turns.give)
    server.expose("reset_turns", turns.reset)
    server.expose("top_up_turns", turns.top_up)
