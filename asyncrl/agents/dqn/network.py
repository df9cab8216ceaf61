"""DQN's dueling network, and what the agent serves and exports of it."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.dqn.settings import Settings
from asyncrl.agents.nn.encoders import Encoder, mlp
from asyncrl.agents.nn.export import RESETS, Exportable, GreedyPolicy
from asyncrl.agents.nn.own_network import OwnEncoder
from asyncrl.agents.nn.policies import Inputs, PolicyNetwork
from asyncrl.agents.spaces.observations import Observations
from asyncrl.agents.spaces.readers import expose_conventions
from asyncrl.agents.spaces.teams import SHARED_KEY, seat_for_export, teams_of


class Network(PolicyNetwork):
    def __init__(self, seat: asyncrl.Seat, config: asyncrl.Config) -> None:
        super().__init__(seat)
        settings: Settings = config.settings
        actions = seat.action_space
        if not isinstance(actions, spaces.Discrete):
            raise asyncrl.ConfigError(f"dqn takes Discrete actions, not {actions}; use ppo")
        self.first_action = int(actions.start)
        self.masks = asyncrl.Masks(actions)
        self.follows_masks = settings.masks
        if settings.network is None:
            observations = Observations(seat.observation_space, config.env.channel_axis)
            self.encoder = Encoder(observations, normalise=False, pad=config.env.pad_images)
        else:
            self.encoder = OwnEncoder(seat, settings, outputs="dqn adds its own heads")
        hidden = () if self.encoder.has_only_images else settings.hidden
        self.head = mlp([self.encoder.size, *hidden, 1 + int(actions.n)], nn.ReLU, last_gain=0.1)

    def forward(self, *inputs: Any) -> Tensor:
        """Each action's value: the state's, plus the action's advantage over the mean."""
        outputs = self.head(self.encoder(*inputs))
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)

    @torch.no_grad()
    def scale_values(self, factor: float) -> None:
        for parameter in self.head[-1].parameters():
            parameter.mul_(factor)

    def choose(self, inputs: Inputs, mask: Tensor | None, state: Any) -> tuple[Tensor, None]:
        return best_legal(self(*inputs), mask) + self.first_action, None


def best_legal(values: Tensor, mask: Tensor | None) -> Tensor:
    return (values if mask is None else values.where(mask, -torch.inf)).argmax(1)


def seat_of(config: asyncrl.Config, resets: int = 0) -> asyncrl.Seat:
    agents, seat = teams_of(config, resets)[SHARED_KEY]
    if agents != [None]:
        raise asyncrl.ConfigError("dqn plays one agent, and this environment has several; use ppo")
    return seat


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
    seat = seat_for_export(seat_of(config, RESETS), key, config, checkpoint)
    network = Network(seat, config)
    network.load_state_dict(asyncrl.to_torch(checkpoint.weights[key]))
    return GreedyPolicy(network, seat).exportable()
