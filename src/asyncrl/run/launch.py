"""Whole runs on this machine: which processes start, and in what order they end."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncrl.adapters.tasks import first_of
from asyncrl.protocol.errors import ConfigError, Error
from asyncrl.rollout.config import Config
from asyncrl.run.agent import load_agent
from asyncrl.run.children import Child, keep_working
from asyncrl.run.folder import claimed, new_folder
from asyncrl.run.hosting import host_run
from asyncrl.run.loading import check_environment, config_from, table_of

_START_SECONDS = 600.0  # for children, whose parent knows at once if their server has died
_PathLike = str | os.PathLike[str]


class Watcher:
    """Hears what a run does. This one passes on the children's standard error, and no more."""

    def event(self, name: str, value: Any) -> None:
        pass

    def echo(self, line: str) -> None:
        print(line, file=sys.stderr)


async def train(
    config: Config,
    out: _PathLike | None = None,
    *,
    resume: bool = False,
    init_from: _PathLike | None = None,
) -> dict[str, Any]:
    """Run a server, a learner and workers until a `[stop]` rule holds, and return the summary.

    `out` is the run's folder. With `resume`, a run that is there goes on from its last
    checkpoint. Cancelling this stops the run with a checkpoint; cancelling again kills it.
    """
    stop: asyncio.Future[str] = asyncio.get_running_loop().create_future()
    running = asyncio.create_task(run_training(config, out, resume, init_from, stop, Watcher()))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        if not stop.done():
            stop.set_result("interrupt")
        with contextlib.suppress(Error):
            await running
        raise


async def run_training(
    config: Config,
    out: _PathLike | None,
    resume: bool,
    init_from: _PathLike | None,
    stop: asyncio.Future[str],
    watcher: Watcher,
) -> dict[str, Any]:
    if not config.rollout.workers:
        raise ConfigError("train needs rollout.workers of 1 or more; `asyncrl serve` needs none")
    async with _prepared(config, out, resume, init_from, watcher) as (config, initial):
        # Only this user can enter the folder, so no one else can reach the socket.
        short = None if len(tempfile.gettempdir()) < 60 else "/tmp"
        with tempfile.TemporaryDirectory(prefix="asyncrl-", dir=short) as private:
            address = f"ipc://{private}/server"
            start = functools.partial(Child, config=config, emit=watcher.event, echo=watcher.echo)
            async with start("server", kind="server", address=address, init_from=initial) as server:

                def tell_server(_: object) -> None:
                    if "address" not in server.events:
                        server.signal(signal.SIGKILL)  # Nothing has run, so nothing is lost.
                    server.signal(
                        signal.SIGTERM if stop.result() == "interrupt" else signal.SIGUSR1
                    )

                stop.add_done_callback(tell_server)
                counts = {"play": config.rollout.workers, **config.rollout.roles}
                helpers = [
                    run_learner_process(config, address, watcher),
                    run_workers(config, [address], counts, _START_SECONDS, watcher),
                ]
                return await _until_served(_summary_from(server, stop), helpers, stop)


async def _summary_from(server: Child, stop: asyncio.Future[str]) -> dict[str, Any]:
    try:
        await server.wait()
    except Error:
        if stop.done() and server.status < 0 and "progress" not in server.events:
            raise asyncio.CancelledError from None  # It was stopped before it began.
        raise
    return server.events["summary"]


async def run_serving(
    config: Config,
    out: _PathLike | None,
    resume: bool,
    init_from: _PathLike | None,
    stop: asyncio.Future[str],
    watcher: Watcher,
    *,
    address: str,
    insecure: bool,
    learner: bool,
) -> dict[str, Any]:
    """Serve a run from this process, with the learner in a child."""
    async with _prepared(config, out, resume, init_from, watcher) as (config, initial):
        bound: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def emit(name: str, value: Any) -> None:
            watcher.event(name, value)
            if name == "address" and not bound.done():
                bound.set_result(value)

        async def learn() -> None:
            await run_learner_process(config, await bound, watcher)

        serving = host_run(config, address, stop, emit, insecure=insecure, init_from=initial)
        return await _until_served(serving, [learn()] if learner else [], stop)


async def run_learner_process(config: Config, address: str, watcher: Watcher) -> None:
    if load_agent(config.agent, config.import_paths).learn:
        job = {"kind": "learner", "address": address, "timeout": _START_SECONDS}
        async with Child("learner", config, watcher.event, watcher.echo, **job) as learner:
            await learner.wait()


async def run_workers(
    config: Config,
    addresses: list[str],
    counts: Mapping[str, int],
    timeout: float,
    watcher: Watcher,
) -> None:
    """Keep `counts[role]` workers of each role going, until the run ends."""
    starts: list[Callable[[], Child]] = []
    for role, count in counts.items():
        for index in range(count):
            name = f"{'worker' if role == 'play' else role} {index}"
            job = {"addresses": addresses, "role": role, "index": index, "timeout": timeout}
            starts.append(
                functools.partial(
                    Child, name, config, watcher.event, watcher.echo, kind="worker", **job
                )
            )
    await first_of(*map(keep_working, starts))


async def _until_served(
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


@contextlib.asynccontextmanager
async def _prepared(
    config: Config,
    out: _PathLike | None,
    resume: bool,
    init_from: _PathLike | None,
    watcher: Watcher,
) -> AsyncIterator[tuple[Config, str | None]]:
    """Check all that can be checked before a process starts, and claim the run's folder."""
    given = config.run_dir if out is None else Path(out).expanduser()
    config = config_from(table_of(config))  # It may have been changed since it was loaded.
    check_environment(config)
    initial = None if init_from is None else Path(init_from).expanduser().absolute()
    if initial and not initial.exists():
        raise ConfigError(f"cannot start from {initial}: there is no such file or folder")
    folder = (given or new_folder(config)).absolute()
    async with claimed(folder, config, resume):
        watcher.event("folder", str(folder))
        yield dataclasses.replace(config, run_dir=folder), str(initial) if initial else None
