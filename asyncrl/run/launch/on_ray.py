"""A run on a Ray cluster. Ray places and watches the processes; their data flows over ZeroMQ."""

import asyncio
import contextlib
import functools
import logging
import math
import signal
import time
from collections.abc import Iterator
from typing import Any

import ray

from asyncrl.concurrency.tasks import all_of, first_of
from asyncrl.config.agents import load_agent
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError, RunError
from asyncrl.log import log
from asyncrl.run.cores import usable_cores
from asyncrl.run.launch.children import Process, job_for, keep_working
from asyncrl.run.launch.local import START_SECONDS, Spawn, run_workers, summary_from, until_served
from asyncrl.run.launch.packing import Need
from asyncrl.run.launch.ray_hosts import Hosts, Remote
from asyncrl.run.launch.ray_room import check_shares, find_room, kinds_of, needs_of, no_room
from asyncrl.run.launch.shipping import users_modules
from asyncrl.run.launch.start import Start, prepared, worker_counts
from asyncrl.transport.secret import new_secret

_SERVER_LOSSES = 5  # in a row, before it has reported any progress


async def run_on_ray(start: Start, address: str | None) -> dict[str, Any]:
    """Nothing starts until every process has its room."""
    async with prepared(start) as (config, options):
        check_shares(config)
        modules = users_modules(config)
        with _cluster(address, config.ray.cpus * len(kinds_of(config))):
            needs = needs_of(config)
            async with Hosts(needs, modules) as hosts:
                reserving = _reserve(hosts, needs, config.ray.wait_seconds)
                await first_of(reserving, asyncio.shield(start.stop))
                if start.stop.done():
                    raise asyncio.CancelledError  # It was stopped before it began.
                return await _run(start, config, options, hosts)


async def _reserve(hosts: Hosts, needs: list[Need], wait_seconds: float | None) -> None:
    began = time.monotonic()
    left = wait_seconds
    while not await hosts.reserve(await find_room(needs, left)):
        left = (wait_seconds or 0) - (time.monotonic() - began)
        if left <= 0:
            raise no_room(needs, wait_seconds)


async def _run(
    start: Start, config: Config, options: dict[str, Any], hosts: Hosts
) -> dict[str, Any]:
    """If the server is lost, everything starts again from its last checkpoint."""
    counts = worker_counts(config)
    secret = new_secret()
    losses = 0

    def spawn(name: str, **job: Any) -> Process:
        return Remote(job_for(name, config, secret=secret, **job), start.watcher, hosts)

    while True:
        async with spawn("server", kind="server", options=options) as server:
            try:
                helpers = [_help(config, counts, server, spawn)]
                return await until_served(summary_from(server, start.stop), helpers, start.stop)
            except RunError as error:
                losses = 1 if "progress" in server.events else losses + 1
                if server.status >= 0 or start.stop.done() or losses > _SERVER_LOSSES:
                    raise
                log.warning("restarting the run", cause=str(error))


async def _help(config: Config, counts: dict[str, int], server: Process, spawn: Spawn) -> None:
    """Run everything but the server."""
    address = await server.event("address")
    replicas: dict[int, str] = {}
    workers: dict[str, Process] = {}
    listening: set[asyncio.Task[None]] = set()
    known = asyncio.Event()

    async def enlist(index: int, replica: Process) -> None:
        replicas[index] = await replica.event("address")
        for worker in workers.values():  # They start again, and so learn the new address.
            worker.signal(signal.SIGTERM)
        if len(replicas) == config.ray.replicas:
            known.set()

    def start_replica(index: int) -> Process:
        replica = spawn(f"replica {index}", kind="replica", primary=address, timeout=START_SECONDS)
        listening.add(asyncio.create_task(enlist(index, replica)))
        return replica

    def start_worker(name: str, **job: Any) -> Process:
        workers[name] = spawn(name, addresses=[address, *replicas.values()], **job)
        return workers[name]

    async def work() -> None:
        if config.ray.replicas:
            await known.wait()
        await run_workers(counts, start_worker, timeout=START_SECONDS)

    starts = [functools.partial(start_replica, index) for index in range(config.ray.replicas)]
    if load_agent(config.agent, config.import_paths).learn:
        job = {"kind": "learner", "address": address, "timeout": START_SECONDS}
        starts.append(functools.partial(spawn, "learner", **job))
    try:
        await first_of(all_of(work(), *map(keep_working, starts)))
    finally:
        for task in listening:
            task.cancel()


@contextlib.contextmanager
def _cluster(address: str | None, cpus: float) -> Iterator[None]:
    local: Any = {"num_cpus": max(usable_cores(), math.ceil(cpus)), "include_dashboard": False}
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        ray.init(address or "local", logging_level=logging.ERROR, **{} if address else local)
    except (ConnectionError, ValueError) as error:
        raise ConfigError(f"cannot join the Ray cluster at {address}: {error}") from None
    for number, handler in handlers.items():  # Ray's own would exit without a checkpoint.
        signal.signal(number, handler)
    try:
        yield
    finally:
        ray.shutdown()
