"""Making a server for an agent: a run's own, a replica, or one with trained weights."""

import contextlib
import inspect
import sys
from collections.abc import AsyncIterator
from typing import Any

from asyncrl.checkpoints.format import Checkpoint
from asyncrl.client.client import connect
from asyncrl.concurrency.tasks import running
from asyncrl.config.agents import load_agent
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError
from asyncrl.monitoring.prometheus import exporting
from asyncrl.monitoring.stalls import keep_watching_models
from asyncrl.run.roles.records import Listening
from asyncrl.run.roles.seeding import prepare_process
from asyncrl.server.server import Server

_IN_PROCESS = Listening()


class WorkersReplica(Server):
    """A replica inside a worker.

    It binds CPU models inline, since a thread would slow the actors.
    """

    def bind(self, key: str, model: Any, **options: Any) -> None:
        # A TorchModel can only exist once the agent has imported it. Some agents have no torch.
        torch_models = sys.modules.get("asyncrl.models.torch.model")
        is_torch = torch_models is not None and isinstance(model, torch_models.TorchModel)
        if is_torch and model.device.type == "cpu":
            options.setdefault("inline", True)
        super().bind(key, model, **options)


def make_server(
    config: Config, listening: Listening, kind: type[Server] = Server, **options: Any
) -> Server:
    return kind(
        listening.address,
        broadcast=listening.broadcast,
        insecure=listening.insecure,
        limits=config.limits,
        keep_checkpoints=config.checkpoint.keep,
        **options,
    )


async def set_up(server: Server, config: Config) -> None:
    """Call the agent's `setup`."""
    done = load_agent(config.agent, config.import_paths).setup(server, config)
    if inspect.isawaitable(done):
        await done


@contextlib.asynccontextmanager
async def monitored(
    server: Server, metrics: str | None, stall_seconds: float
) -> AsyncIterator[None]:
    """Export metrics and watch for hung models, on a server that has no coordinator."""
    async with (
        connect(server) as client,
        exporting(metrics, client, stall_seconds),
        running(keep_watching_models(server, stall_seconds)),
    ):
        yield


@contextlib.asynccontextmanager
async def serving_trained(
    config: Config, checkpoint: Checkpoint, listening: Listening = _IN_PROCESS
) -> AsyncIterator[Server]:
    server = make_server(config, listening, trained=checkpoint)
    prepare_process(config, config.server.threads)
    await set_up(server, config)
    async with server, monitored(server, listening.metrics, config.server.stall_seconds):
        yield server


@contextlib.asynccontextmanager
async def serving_replica(
    config: Config, primary: str, listening: Listening = _IN_PROCESS
) -> AsyncIterator[Server]:
    """Serve a replica. Without an address, it is the local replica of a worker."""
    kind = WorkersReplica if listening.address is None else Server
    server = make_server(config, listening, kind, follow=primary)
    await set_up(server, config)
    if not server.stats()["keys"]:
        raise ConfigError(f"the agent {config.agent!r} binds no model for a replica to serve")
    async with server:
        yield server
