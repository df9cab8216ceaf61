"""The role of a run's server."""

import asyncio
from pathlib import Path

from asyncrl import names
from asyncrl.client.client import connect
from asyncrl.concurrency.serial import is_serial
from asyncrl.concurrency.tasks import running
from asyncrl.config.schema import Config
from asyncrl.monitoring.prometheus import exporting
from asyncrl.monitoring.status import statuses
from asyncrl.rollout.recorded import recording
from asyncrl.run.claim import Claim
from asyncrl.run.coordinator.coordinator import Coordinator
from asyncrl.run.folder import advertised
from asyncrl.run.given_weights import publish_initial
from asyncrl.run.roles.agent_servers import make_server, set_up
from asyncrl.run.roles.records import Diagnosed, Emit, Finished, Measured, ServerRole, Serving
from asyncrl.run.roles.seeding import prepare_process


async def run_server(
    role: ServerRole, config: Config, stop: asyncio.Future[str], emit: Emit
) -> None:
    """Serve the run until a rule holds, or `stop` gives a cause."""
    folder, timeout = config.run_dir, config.server.session_timeout
    stall_seconds = config.server.stall_seconds
    assert folder is not None
    claim = Claim(folder)
    server = make_server(
        config, role.listening, directory=folder, session_timeout=timeout, identity=claim.identity
    )
    client = connect(server)
    coordinator = Coordinator(server, client, config, claim, lambda line: emit(Measured(line)))
    stop.add_done_callback(lambda _: coordinator.stopping.stop_in_a_hurry(stop.result()))

    async def diagnose() -> None:
        if not is_serial():  # There, all parts take turns in one thread.
            async for status in statuses(client):
                emit(Diagnosed("" if coordinator.stopping.cause else status.bottleneck))

    async def coordinate() -> None:
        async with running(diagnose()):
            summary = await coordinator.run()
        emit(Finished(summary))
        await coordinator.dismiss_workers()

    prepare_process(config, config.server.threads)
    with recording(config) as record:
        await set_up(server, config)
    claim.spaces = record.as_bytes()
    async with server, client, exporting(role.listening.metrics, client, stall_seconds):
        # A requeued job repeats its command line, and must not go back to the first weights.
        if role.init_from and await client.store.get(names.PROGRESS, None) is None:
            await publish_initial(client, Path(role.init_from))
            await coordinator.save_start()
        with advertised(folder, server.address):
            emit(Serving(server.address))
            async with running(coordinate(), server.serve_forever()) as tasks:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
