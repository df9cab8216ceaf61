"""What DQN puts on the server, and what it exports."""

import asyncrl
from asyncrl.agents.dqn.network import Network, seat_of
from asyncrl.agents.dqn.settings import Settings
from asyncrl.agents.nn.export import RESETS, Exportable, GreedyPolicy
from asyncrl.agents.spaces.readers import expose_conventions


def setup(server: asyncrl.Server, config: asyncrl.Config) -> None:
    settings: Settings = config.settings
    network = Network(seat_of(config), config)
    network.bind(server, "policy", config)
    replay = asyncrl.Replay(
        settings.capacity,
        settings.alpha,
        config.seed,
        samples_per_insert=settings.samples_per_insert,
    )
    server.add_replay("steps", replay)
    expose_conventions(server, config, network.encoder.reading)


def exportable(config: asyncrl.Config, checkpoint: asyncrl.Checkpoint, key: str) -> Exportable:
    seat = seat_of(config, RESETS)
    network = Network(seat, config)
    network.load_state_dict(asyncrl.to_torch(checkpoint.weights[key]))
    return GreedyPolicy(network, seat).exportable()
