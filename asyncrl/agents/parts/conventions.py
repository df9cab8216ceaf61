"""How spaces are read, and so what a network's weights mean and what it must be sent.

Actors take them from the server, which has the run's own config. A worker's may differ: it may have
been given the file that an older run was started from, which that run has outlived.
"""

from typing import NamedTuple

import asyncrl

_FUNCTION = "conventions"


class Conventions(NamedTuple):
    channel_axis: str
    scale_wide_actions: bool
    reading: str = "features"
    """For a network of the user's, "leaves", or "packed" if it collates."""
    state_size: int = 0


def expose_conventions(
    server: asyncrl.Server, config: asyncrl.Config, reading: str = "features", state_size: int = 0
) -> None:
    async def give() -> tuple[str, bool, str, int]:
        return config.env.channel_axis, config.env.scale_wide_actions, reading, state_size

    server.expose(_FUNCTION, give)


async def servers_conventions(client: asyncrl.Client) -> Conventions:
    return Conventions(*await client.call(_FUNCTION))
