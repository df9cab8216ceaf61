"""What self-play puts on the server."""

from collections.abc import Iterable
from typing import Any

import asyncrl
from asyncrl.agents.selfplay.league import League
from asyncrl.agents.selfplay.matches import length
from asyncrl.agents.selfplay.networks.duel import DuelNetwork
from asyncrl.agents.selfplay.networks.making import network_for
from asyncrl.agents.selfplay.settings import RIVAL, Settings


def setup(server: asyncrl.Server, config: asyncrl.Config) -> None:
    settings: Settings = config.settings
    bind_keys(server, config, ["newcomer", "best", *([RIVAL] if settings.league else [])])
    server.add_replay("positions", asyncrl.Replay(settings.capacity, alpha=0, seed=config.seed))
    League(server, config.run_dir).expose()


def bind_keys(server: Any, config: asyncrl.Config, keys: Iterable[str]) -> None:
    """Bind the keys, all with the same first weights. `server` may be a blocking one."""
    made = network_for(config.settings)
    methods = ["alone", "scored"] if isinstance(made.network, DuelNetwork) else []
    for key in keys:
        model = config.served(made.network, methods)
        if config.settings.has_length_to_beat:
            server.bind(key, model, collate=length.collate, split=length.split)
        else:
            server.bind(key, model, collate=made.collate if made.users_collate else None)
