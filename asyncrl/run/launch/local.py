"""Whole runs on this machine: which processes start, and in what order they end."""

import asyncio
import contextlib
import functools
import signal
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from asyncrl.concurrency.tasks import first_of
from asyncrl.config.agents import load_agent
from asyncrl.config.schema import Config
from asyncrl.errors import Error
from asyncrl.run.cores import plan_cores
from asyncrl.run.launch.children import Child, Process, job_for, keep_working
from asyncrl.run.launch.start import PathLike, Start, Watcher, prepared, worker_counts
from asyncrl.run.roles.hosting import host_run

START_SECONDS = 600.0  # for children, whose parent knows at once if their server has died
Spawn = Callable[..., Process]
"""Takes a process's name, and the fields of its job."""


async def train(
    config: Config,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    init_from: PathLike | None = None,
) -> dict[str, Any]:
    """Run a server, a learner and workers until a `[stop]` rule holds, and return the summary.

    `out` is the run's folder. With `resume`, a run that is there goes on from its last
    checkpoint. Cancelling this stops the run with a checkpoint; cancelling again kills it.
    """
    stop: asyncio.Future[str] = asyncio.get_running_loop().create_future()
    start = Start(config, out, resume, init_from, stop, Watcher())
    running = asyncio.create_task(run_training(start))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        if not stop.done():
            stop.set_result("interrupt")
        with contextlib.suppress(Error):
            await running
        raise


async def run_training(start: Start) -> dict[str, Any]:
    counts = worker_counts(start.config)
    async with prepared(start) as (config, options):
        # Only this user can enter the folder, so no one else can reach the socket.
        short = None if len(tempfile.gettempdir()) < 60 else "/tmp"
        with tempfile.TemporaryDirectory(prefix="asyncrl-", dir=short) as private:
            address = f"ipc://{private}/server"
            spawn = spawner(config, start.watcher, secret="", cores=plan_cores(config))
            async with spawn("server", kind="server", address=address, options=options) as server:
                helpers = [
                    _learn(config, address, spawn),
                    run_workers(counts, spawn, addresses=[address], timeout=START_SECONDS),
                ]
                return await until_served(summary_from(server, start.stop), helpers, start.stop)


async def run_serving(
    start: Start, address: str, learner: bool, **listening: Any
) -> dict[str, Any]:
    """Serve a run from this process, with the learner in a child."""
    async with prepared(start) as (config, options):
        bound: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def emit(name: str, value: Any) -> None:
            start.watcher.event(name, value)
            if name == "address" and not bound.done():
                bound.set_result(value)

        async def learn() -> None:
            await _learn(config, await bound, spawner(config, start.watcher))

        serving = host_run(config, address, start.stop, emit, **options, **listening)
        return await until_served(serving, [learn()] if learner else [], start.stop)


def spawner(config: Config, watcher: Watcher, **shared: Any) -> Spawn:
    def spawn(name: str, **job: Any) -> Process:
        return Child(job_for(name, config, **shared, **job), watcher.event, watcher.echo)

    return spawn


async def run_workers(counts: Mapping[str, int], spawn: Spawn, **job: Any) -> None:
    """Keep `counts[role]` workers of each role going, until the run ends."""
    starts = []
    for role, count in counts.items():
        for index in range(count):
            name = f"{'worker' if role == 'play' else role} {index}"
            starts.append(
                functools.partial(spawn, name, kind="worker", role=role, index=index, **job)
            )
    await first_of(*map(keep_working, starts))


async def summary_from(server: Process, stop: asyncio.Future[str]) -> dict[str, Any]:
    """Wait for the server's process, and pass `stop` on to it."""

    def tell_server(_: object) -> None:
        if "address" not in server.events:
            server.signal(signal.SIGKILL)  # Nothing has run, so nothing is lost.
        server.signal(signal.SIGTERM if stop.result() == "interrupt" else signal.SIGUSR1)

    stop.add_done_callback(tell_server)
    try:
        await server.wait()
    except Error:
        if stop.done() and server.status < 0 and "progress" not in server.events:
            raise asyncio.CancelledError from None  # It was stopped before it began.
        raise
    finally:
        stop.remove_done_callback(tell_server)
    return server.events["summary"]


async def until_served(
    serving: Awaitable[Any], helpers: Sequence[Awaitable[None]], stop: asyncio.Future[str]
) -> Any:
    """Wait for the server. If a helper fails first, the server saves the run before it ends."""
    failures: list[Error] = []

    async def help_with(helper: Awaitable[None]) -> None:
        try:
            await helper
        except Error as error:
            if not stop.done():
                failures.append(error)
                stop.set_result("failure")
        await asyncio.Future()

    try:
        result = await first_of(serving, *map(help_with, helpers))
    except (Error, asyncio.CancelledError):
        if not failures:
            raise
    if failures:
        raise failures[0]
    return result


async def _learn(config: Config, address: str, spawn: Spawn) -> None:
    if load_agent(config.agent, config.import_paths).learn:
        async with spawn(
            "learner", kind="learner", address=address, timeout=START_SECONDS
        ) as child:
            await child.wait()
