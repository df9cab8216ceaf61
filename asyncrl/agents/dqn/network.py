"""DQN's dueling network, and what the agent serves and exports of it."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.dqn.settings import Settings
from asyncrl.agents.nn.candidates import Scorer
from asyncrl.agents.nn.encoders import Inputs, mlp
from asyncrl.agents.nn.export import RESETS, Exportable, GreedyPolicy
from asyncrl.agents.nn.policies import PolicyNetwork
from asyncrl.agents.spaces.teams import (
    SHARED_KEY,
    Team,
    check_evaluations,
    seat_for_export,
    teams_of,
)
from asyncrl.agents.spaces.views import Conventions, expose_conventions


class Network(PolicyNetwork):
    """An action's value is the state's, plus the action's advantage over the mean."""

    def __init__(self, seat: asyncrl.Seat, config: asyncrl.Config) -> None:
        settings: Settings = config.settings
        actions = seat.action_space
        if not isinstance(actions, spaces.Discrete):
            raise asyncrl.ConfigError(f"dqn takes Discrete actions, not {actions}; use ppo")
        super().__init__(seat, config, outputs="dqn adds its own heads", normalise=False)
        self.first_action = int(actions.start)
        sizes = [self.encoder.size, *(() if self.encoder.has_only_images else settings.hidden)]
        advantages = 0 if self.candidates else int(actions.n)
        self.head = mlp([*sizes, 1 + advantages], nn.ReLU, last_gain=0.1)
        if self.candidates:
            self.scorer = Scorer(self.encoder.candidate_size, sizes, last_gain=0.1)

    def forward(self, *inputs: Any) -> Tensor:
        """Each action's value. It is minus infinity in a place that has no legal candidate."""
        features, choices, _ = self.encoder.encode(inputs)
        outputs = self.head(features)
        value, advantages = outputs[:, :1], outputs[:, 1:]
        if choices is None:
            return value + advantages - advantages.mean(1, keepdim=True)
        advantages = self.scorer(features, choices) * choices.legal
        counts = choices.legal.sum(1, keepdim=True)
        values = value + advantages - advantages.sum(1, keepdim=True) / counts.clamp(min=1)
        # An episode may terminate without candidates, and its unused value must be finite.
        return values.where(choices.legal | (counts == 0), -torch.inf)

    def play(self, *inputs: Any, draws: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
        """What actors call. It gives an action, that action's value, and the best legal value.

        A draw in [0, 1) picks among the legal actions, and a negative one takes the best.
        """
        values = _of_legal(self(*inputs).float(), mask)
        best_values, best = values.max(1)
        ranks = (values > -torch.inf).cumsum(1)
        drawn = (ranks <= draws[:, None] * ranks[:, -1:]).sum(1)
        actions = best.where(draws < 0, drawn)
        return actions, values.gather(1, actions[:, None]).squeeze(1), best_values

    @torch.no_grad()
    def scale_values(self, factor: float) -> None:
        last_layers = [self.head[-1], *(self.scorer.last_layers() if self.candidates else ())]
        for parameter in nn.ModuleList(last_layers).parameters():
            parameter.mul_(factor)

    def choose(self, inputs: Inputs, mask: Tensor | None, state: Any) -> tuple[Tensor, None]:
        return best_legal(self(*inputs), mask) + self.first_action, None


def best_legal(values: Tensor, mask: Tensor | None) -> Tensor:
    return _of_legal(values, mask).argmax(1)


def _of_legal(values: Tensor, mask: Tensor | None) -> Tensor:
    return values if mask is None else values.where(mask, -torch.inf)


def seat_of(config: asyncrl.Config, resets: int = 0) -> asyncrl.Seat:
    agents, seat = teams_of(config, resets)[SHARED_KEY]
    if agents != [None]:
        raise asyncrl.ConfigError("dqn plays one agent, and this environment has several; use ppo")
    return seat


def setup(server: asyncrl.Server, config: asyncrl.Config) -> None:
    settings: Settings = config.settings
    seat = seat_of(config)
    check_evaluations(config, {SHARED_KEY: Team([None], seat)})
    network = Network(seat, config)
    network.bind(server, "policy", config)
    replay = asyncrl.Replay(
        settings.capacity,
        settings.alpha,
        config.seed,
        samples_per_insert=settings.samples_per_insert,
    )
    server.add_replay("steps", replay)
    expose_conventions(server, Conventions.of(config, reading=network.encoder.reading))


def exportable(config: asyncrl.Config, checkpoint: asyncrl.Checkpoint, key: str) -> Exportable:
    seat = seat_for_export(seat_of(config, RESETS), key, config, checkpoint)
    network = Network(seat, config)
    network.load_state_dict(asyncrl.to_torch(checkpoint.weights[key]))
    return GreedyPolicy(network, seat).exportable()
