"""The role of a replica: a server that answers model calls with its primary's weights."""

import asyncio
import contextlib

from asyncrl import names
from asyncrl.client.client import Client, connect
from asyncrl.concurrency.tasks import running
from asyncrl.config.schema import Config
from asyncrl.errors import Disconnected
from asyncrl.run.joining import await_end
from asyncrl.run.roles.agent_servers import monitored, serving_replica
from asyncrl.run.roles.records import Emit, ReplicaRole, Serving
from asyncrl.run.roles.seeding import prepare_process, seed_replica


async def run_replica(role: ReplicaRole, config: Config, emit: Emit) -> None:
    """Serve until the primary's run ends. The replica outlasts any absence of its primary."""
    prepare_process(config, config.server.threads)
    async with (
        serving_replica(config, role.primary, role.listening) as server,
        monitored(server, role.listening.metrics, config.server.stall_seconds),
        connect(role.primary, timeout=role.timeout) as primary,
    ):
        if primary.serves(names.AWAIT_END):
            primary.stay_with(primary.identity)
        seed_replica()
        emit(Serving(server.address))
        async with running(_await_end_of(primary), server.serve_forever()) as tasks:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


async def _await_end_of(primary: Client) -> None:
    while primary.serves(names.AWAIT_END):
        with contextlib.suppress(Disconnected):
            await await_end(primary)
            return
    await asyncio.Future()
