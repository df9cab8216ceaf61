"""A whole run in this process, for a debugger. On a `SerialLoop` it repeats exactly."""

import asyncio
import dataclasses
from typing import Any

from asyncrl.concurrency.tasks import first_of
from asyncrl.config.agents import load_agent
from asyncrl.config.schema import Config
from asyncrl.run.launch.start import Start, prepared, worker_counts
from asyncrl.run.roles.hosting import host_learner, host_run
from asyncrl.run.roles.worker import run_worker

_TIMEOUT = 600.0


async def run_serially(start: Start) -> dict[str, Any]:
    counts = worker_counts(start.config)
    async with prepared(start) as (config, options):
        config = _for_one_thread(config)
        bound: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def emit(name: str, value: Any) -> None:
            start.watcher.event(name, value)
            if name == "address":
                bound.set_result(value)

        async def learn() -> None:
            if load_agent(config.agent, config.import_paths).learn:
                await host_learner(config, await bound, _TIMEOUT)
            await asyncio.Future()

        async def work(role: str, index: int) -> None:
            await run_worker(config, [await bound], role, index, _TIMEOUT, lambda: None)
            await asyncio.Future()

        workers = [work(role, index) for role, count in counts.items() for index in range(count)]
        serving = host_run(config, None, start.stop, emit, **options)
        return await first_of(serving, learn(), *workers)


def _for_one_thread(config: Config) -> Config:
    """How torch splits a sum among threads changes its last digits."""
    return dataclasses.replace(
        config,
        server=dataclasses.replace(config.server, threads=1),
        learner=dataclasses.replace(config.learner, threads=1),
        rollout=dataclasses.replace(config.rollout, inference="server"),
    )
