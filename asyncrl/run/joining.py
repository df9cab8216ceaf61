"""Joining a run that another process serves: taking its config, and hearing of its end."""

import contextlib

from asyncrl import names
from asyncrl.client.client import Client, connect
from asyncrl.config.agents import built_in_agents, load_agent
from asyncrl.config.loading import config_from, imports_of
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError, SessionLost


async def servers_config(address: str, timeout: float, only_plays: bool = False) -> Config:
    """The config of the run at `address`. It is refused if it names code to import."""
    async with connect(address, timeout=timeout) as client:
        if not client.serves(names.CONFIG):
            raise ConfigError(f"{address} is not serving a run; start one with `asyncrl serve`")
        table = await client.call(names.CONFIG)
    runs_no_model = only_plays and table["rollout"]["inference"] == "server"
    if runs_no_model and table["agent"] in built_in_agents():
        for name in load_agent(table["agent"]).requirements.server_settings:
            table["settings"].pop(name, None)
    if imports := imports_of(table):
        raise ConfigError(
            f"the server's config imports {', '.join(map(repr, imports))}, and code is never named "
            "by the network; give CONFIG on the command line"
        )
    return config_from(table | {"import_paths": []})


async def await_end(client: Client) -> None:
    """Wait until the run is over. A restart of its server does not count."""
    while True:
        with contextlib.suppress(SessionLost):
            await client.call(names.AWAIT_END, client.id)
            return
