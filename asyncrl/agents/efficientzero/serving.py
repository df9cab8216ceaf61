"""What EfficientZero puts on the server."""

import asyncrl
from asyncrl.agents.efficientzero.planning import Planner
from asyncrl.agents.efficientzero.settings import END_OF_PLAY, Settings
from asyncrl.agents.spaces.readers import expose_conventions

_METHODS = "play", "refresh"


def setup(server: asyncrl.Server, config: asyncrl.Config) -> None:
    settings: Settings = config.settings
    planner = Planner(config)
    for key in ("policy", "target"):
        server.bind(key, config.served(planner, _METHODS), max_batch=settings.slice_size)
    replay = asyncrl.Replay(
        settings.capacity,
        settings.alpha,
        config.seed,
        samples_per_insert=settings.samples_per_insert,
    )

    async def end_of_play() -> None:
        """No more steps will come, so samples no longer wait for them."""
        replay.samples_per_insert = None

    server.add_replay("steps", replay)
    server.add_queue("batches", settings.queue)
    server.expose(END_OF_PLAY, end_of_play)
    expose_conventions(server, config)
