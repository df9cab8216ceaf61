"""What PPO puts on the server, which first weights it takes, and what it exports."""

import asyncio
import functools
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.nn.export import RESETS, Exportable, GreedyPolicy
from asyncrl.agents.ppo.memories import Transformer
from asyncrl.agents.ppo.network import Network
from asyncrl.agents.ppo.past import RENEW, SUFFIX, Pool
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.spaces.actions import Actions, Leaf
from asyncrl.agents.spaces.teams import (
    agents_per_game,
    check_evaluations,
    seat_for_export,
    teams_of,
)
from asyncrl.agents.spaces.views import Conventions, actors_seat, expose_conventions

_HEADS = ("memory.", "actor.", "critic.")
_NORMALISERS = {
    "encoder.moments": (*_HEADS, "encoder.embed."),
    "encoder.others.moments": _HEADS,
    "critic_encoder.moments": ("critic.",),
}
"""The normalisers of observations, each with the parts of the network that read its result."""


def setup(server: asyncrl.Server, config: asyncrl.Config) -> None:
    teams = teams_of(config)
    check_evaluations(config, teams)
    networks = {key: Network(team.seat, config) for key, team in teams.items()}
    context_steps = 0
    for key, network in networks.items():
        split = {"greedy": functools.partial(_for_each_caller, network.actions)}
        history = None
        if isinstance(network.memory, Transformer):
            history = network.memory.history(config.settings.memory_max_bytes)
            context_steps = network.memory.context_steps
        network.bind(server, key, config, split=split, history=history)
        if config.settings.past_opponents:
            network.bind(server, key + SUFFIX, config, split=split, history=history)
    if config.settings.past_opponents:
        if any(team.agents == [None] for team in teams.values()):
            raise asyncrl.ConfigError(
                "settings.past_opponents is for a PettingZoo environment, and this one has a "
                "single agent"
            )
        server.expose(RENEW, Pool(server, config.run_dir, list(teams)).renew)
    server.expose("objection_to_part", functools.partial(objection_to_part, networks))
    server.add_queue("unrolls", capacity=1)  # The learner sets it.
    first = next(iter(networks.values()))  # They are all of one kind.
    if first.encoder.has_heads and config.settings.hidden != Settings.hidden:
        logging.getLogger("asyncrl").warning("settings.hidden does nothing: the network has heads")
    conventions = Conventions.of(
        config,
        reading=first.encoder.reading,
        state_size=first.state_size,
        context_steps=context_steps,
        needs_game_state=any(team.seat.state_space is not None for team in teams.values()),
    )
    expose_conventions(server, conventions)
    _expose_to_both_sides(server, agents_per_game(teams), config.learner.processes)


def _for_each_caller(actions: Actions, output: Any, calls: list[Any]) -> list[Any]:
    if not isinstance(output, tuple):
        return [actions.for_env(action) for action in np.asarray(output)]
    chosen, states = output
    return list(zip(_for_each_caller(actions, chosen, calls), np.asarray(states), strict=True))


def _expose_to_both_sides(server: asyncrl.Server, agents: int, ranks: int) -> None:
    """Expose what sizes the items and the queue. Under torchrun, `ranks` is only a first guess."""
    has_learner = asyncio.Event()
    claims: dict[int, int] = {}
    resizing = asyncio.Lock()

    async def agents_and_ranks() -> tuple[int, int]:
        return agents, ranks

    async def learner_is_ready(count: int) -> None:
        nonlocal ranks
        ranks = count
        claims.clear()
        has_learner.set()

    async def await_learner() -> int:
        await has_learner.wait()
        return ranks

    async def claim_room(rank: int, items: int) -> None:
        claims[rank] = items
        async with resizing, asyncrl.connect(server) as client:
            await client.queue("unrolls").resize(sum(claims.values()))

    for function in (agents_and_ranks, learner_is_ready, await_learner, claim_room):
        server.expose(function.__name__, function)


def objection_to_part(networks: Mapping[str, nn.Module], key: str, names: list[str]) -> str | None:
    """A new normaliser would change what the given layers' inputs mean, at the first update."""
    network = networks.get(key)
    whole = network.state_dict() if network else {}  # Other keys do not learn.
    for normaliser, readers in _NORMALISERS.items():
        mean = f"{normaliser}.mean"
        is_left_out = mean not in names and len(whole.get(mean, ()))  # Images have an empty one.
        given = [name for name in whole if name in names and name.startswith(readers)]
        if given and is_left_out:
            return (
                f"the first weights have {given[0]}, but not {normaliser}, which normalises the "
                "observations for it; add that normaliser's mean, variance and count, or, if they "
                "were trained on raw observations, set settings.normalise_observations=false"
            )
    return None


def exportable(config: asyncrl.Config, checkpoint: asyncrl.Checkpoint, key: str) -> Exportable:
    teams = teams_of(config, RESETS)
    own_key = key if key in teams else key.removesuffix(SUFFIX)
    seat = seat_for_export(teams[own_key].seat, own_key, config, checkpoint)
    network = Network(seat, config)
    network.load_state_dict(asyncrl.to_torch(checkpoint.weights[key]))
    seen = actors_seat(seat, config.settings.critic_only)
    return GreedyPolicy(network, seen, _ForEnvs(network.actions)).exportable()


class _ForEnvs(nn.Module):
    """`Actions.for_envs`, in torch. It gives each leaf of the actions, by its output's name."""

    def __init__(self, actions: Actions) -> None:
        super().__init__()
        self._names = [".".join(map(str, ["action", *path])) for path in actions.leaves]
        self._columns = [actions.columns[path] for path in actions.leaves]
        self.leaves = nn.ModuleList(map(_LeafForEnvs, actions.leaves.values()))

    def forward(self, chosen: Tensor) -> dict[str, Tensor]:
        parts = zip(self._names, self.leaves, self._columns, strict=True)
        return {name: leaf(chosen[:, columns]) for name, leaf, columns in parts}


class _LeafForEnvs(nn.Module):
    def __init__(self, actions: Leaf) -> None:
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
            chosen = chosen.long() + self._start  # type: ignore[operator]
        else:
            middle, reach, low, high = self._range.unbind()
            chosen = (middle + reach * chosen).maximum(low).minimum(high)
            chosen = chosen if self._dtype.is_floating_point else chosen.round()
        return chosen.to(self._dtype).reshape(-1, *self._shape)
