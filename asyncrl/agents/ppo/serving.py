"""What PPO puts on the server, and what it exports."""

import asyncio
import functools
import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.nn.export import RESETS, Exportable, GreedyPolicy
from asyncrl.agents.ppo.network import Network
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.spaces.actions import Actions
from asyncrl.agents.spaces.readers import expose_conventions
from asyncrl.agents.spaces.teams import agents_per_game, seat_for_export, teams_of


def setup(server: asyncrl.Server, config: asyncrl.Config) -> None:
    teams = teams_of(config)
    networks = {key: Network(team.seat, config) for key, team in teams.items()}
    for key, network in networks.items():
        split = {"greedy": functools.partial(_for_each_caller, network.actions)}
        network.bind(server, key, config, split=split)
    server.add_queue("unrolls", capacity=1)  # The learner sets it.
    first = next(iter(networks.values()))  # They are all of one kind.
    if first.encoder.has_heads and config.settings.hidden != Settings.hidden:
        logging.getLogger("asyncrl").warning("settings.hidden does nothing: the network has heads")
    expose_conventions(server, config, first.encoder.reading, first.state_size)
    _expose_start_of_play(server, agents_per_game(teams))


def _for_each_caller(actions: Actions, output: Any, calls: list[Any]) -> list[Any]:
    if not isinstance(output, tuple):
        return [actions.for_env(action) for action in np.asarray(output)]
    chosen, states = output
    return list(zip(_for_each_caller(actions, chosen, calls), np.asarray(states), strict=True))


def _expose_start_of_play(server: asyncrl.Server, agents: int) -> None:
    """Expose what actors need before they play: the number of agents, and a learner's start."""
    has_learner = asyncio.Event()

    async def give_agents() -> int:
        return agents

    async def learner_is_ready() -> None:
        has_learner.set()

    async def await_learner() -> None:
        await has_learner.wait()

    server.expose("agents_per_game", give_agents)
    server.expose("learner_is_ready", learner_is_ready)
    server.expose("await_learner", await_learner)


def exportable(config: asyncrl.Config, checkpoint: asyncrl.Checkpoint, key: str) -> Exportable:
    seat = seat_for_export(teams_of(config, RESETS)[key].seat, key, config, checkpoint)
    network = Network(seat, config)
    network.load_state_dict(asyncrl.to_torch(checkpoint.weights[key]))
    return GreedyPolicy(network, seat, _ForEnvs(network.actions)).exportable()


class _ForEnvs(nn.Module):
    """`Actions.for_envs`, in torch."""

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        self._dtype: torch.dtype = getattr(torch, actions.space.dtype.name)
        self._shape = actions.space.shape
        self._start = self._range = None
        if actions.choices:
            self._start = torch.tensor(np.ravel(actions.start).tolist())
        else:
            self._range = torch.tensor(
                np.array([actions.middle, actions.reach, actions.low, actions.high])
            )

    def forward(self, chosen: Tensor) -> Tensor:
        if self._range is None:
            chosen = chosen + self._start  # type: ignore[operator]
        else:
            middle, reach, low, high = self._range.unbind()
            chosen = (middle + reach * chosen).maximum(low).minimum(high)
            chosen = chosen if self._dtype.is_floating_point else chosen.round()
        return chosen.to(self._dtype).reshape(-1, *self._shape)
