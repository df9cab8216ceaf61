"""Running an agent's `setup` and `learn` in this process."""

import asyncio
import contextlib
import importlib
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

from asyncrl.agent import names
from asyncrl.agent.learner import Learner, run_learner
from asyncrl.checkpoints.format import Checkpoint
from asyncrl.client.client import Client, connect, router_of
from asyncrl.concurrency.tasks import first_of
from asyncrl.config.agents import built_in_agents, load_agent
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError, Disconnected, SessionLost
from asyncrl.monitoring import status
from asyncrl.monitoring.prometheus import exporting
from asyncrl.run.coordinator.coordinator import Coordinator
from asyncrl.run.folder import advertised
from asyncrl.run.roles.initial import publish_initial
from asyncrl.run.roles.process_setup import prepare_torch
from asyncrl.server.server import Server, services_of, trained_server

Emit = Callable[[str, Any], None]
"""Takes an event's name and its value."""


async def set_up(server: Server, config: Config, threads: int | None = None) -> None:
    prepare_torch(config, threads or config.server.threads)
    done = load_agent(config.agent, config.import_paths).setup(server, config)
    if inspect.isawaitable(done):
        await done


async def host_run(
    config: Config,
    address: str | None,
    stop: asyncio.Future[str],
    emit: Emit,
    *,
    init_from: str | None,
    metrics: str | None,
    **listening: Any,
) -> dict[str, Any]:
    """Serve the run until a rule holds or `stop` gives a cause, and return the summary.

    Emits "address" once it serves, and "progress" every second.
    """
    assert config.run_dir is not None
    timeout = config.server.session_timeout
    server = Server(
        address,
        directory=config.run_dir,
        session_timeout=timeout,
        limits=config.limits,
        **listening,
    )
    coordinator = Coordinator(server, config, config.run_dir, lambda line: emit("progress", line))
    stop.add_done_callback(lambda _: coordinator.stop(stop.result()))
    await set_up(server, config)
    async with server, connect(server) as client, exporting(metrics, lambda: status.read(client)):
        # A requeued job repeats its command line, and must not go back to the first weights.
        if init_from and await client.store.get(names.PROGRESS, None) is None:
            await publish_initial(client, Path(init_from))
        with advertised(config.run_dir, server.address):
            emit("address", server.address)
            return await first_of(coordinator.run(client), server.serve_forever())


async def host_learner(config: Config, address: str, timeout: float) -> None:
    learn = load_agent(config.agent, config.import_paths).learn
    if learn is None:
        raise ConfigError(f"the agent {config.agent!r} defines no learn")

    def start(learner: Learner) -> Coroutine[Any, Any, None]:
        prepare_torch(config, config.learner.threads)
        return learn(client, config, learner)

    if config.agent in built_in_agents():  # They load torch: let that overlap the server's start.
        importlib.import_module(f"asyncrl.agents.{config.agent}.learning")
    async with connect(address, timeout=timeout) as client:
        await run_learner(client, config, start)


async def host_replica(
    config: Config,
    primary: str,
    address: str,
    timeout: float,
    emit: Emit,
    metrics: str | None = None,
    **listening: Any,
) -> None:
    """It outlasts any absence of its primary, and ends with the primary's run, if that has one."""
    async with (
        serving_replica(config, primary, address, **listening) as server,
        monitored(server, metrics),
        connect(primary, timeout=timeout) as client,
    ):

        async def run_ends() -> None:
            while names.AWAIT_END in router_of(client).entries:
                with contextlib.suppress(Disconnected):
                    await await_end(client)
                    return
            await asyncio.Future()

        emit("address", server.address)
        await first_of(run_ends(), server.serve_forever())


async def await_end(client: Client) -> None:
    while True:
        with contextlib.suppress(SessionLost):
            await client.call(names.AWAIT_END)
            return


@contextlib.asynccontextmanager
async def monitored(server: Server, metrics: str | None) -> AsyncIterator[None]:
    async with connect(server) as client, exporting(metrics, lambda: status.read(client)):
        yield


@contextlib.asynccontextmanager
async def serving_trained(
    config: Config, checkpoint: Checkpoint, address: str | None = None, **listening: Any
) -> AsyncIterator[Server]:
    server = trained_server(checkpoint, Server(address, limits=config.limits, **listening))
    await set_up(server, config)
    async with server:
        yield server


@contextlib.asynccontextmanager
async def serving_replica(
    config: Config,
    primary: str,
    address: str | None = None,
    threads: int | None = None,
    **listening: Any,
) -> AsyncIterator[Server]:
    server = Server(address, follow=primary, limits=config.limits, **listening)
    await set_up(server, config, threads)
    if not services_of(server).keys:
        raise ConfigError(f"the agent {config.agent!r} binds no model for a replica to serve")
    async with server:
        yield server
