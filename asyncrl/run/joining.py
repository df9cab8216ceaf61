"""Taking the config of a run that another command serves."""

from asyncrl.agent import names
from asyncrl.client.client import connect
from asyncrl.config.loading import config_from, imports_of
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError

_OF_THE_NETWORK = ("network", "network_kwargs")


async def servers_config(address: str, timeout: float, only_plays: bool = False) -> Config:
    """The config of the run at `address`, as long as it names nothing to import."""
    async with connect(address, timeout=timeout) as client:
        if not client.serves(names.CONFIG):
            raise ConfigError(f"{address} is not serving a run; start one with `asyncrl serve`")
        table = await client.call(names.CONFIG)
    if only_plays and table["rollout"]["inference"] == "server":
        settings = table["settings"].items()  # The server alone runs the network.
        table["settings"] = {key: value for key, value in settings if key not in _OF_THE_NETWORK}
    if imports := imports_of(table):
        raise ConfigError(
            f"the server's config imports {', '.join(map(repr, imports))}, and code is never named "
            "by the network; give CONFIG on the command line"
        )
    return config_from(table | {"import_paths": []})
