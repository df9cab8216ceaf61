"""A run on a Ray cluster. Ray places and watches the processes; their data flows over ZeroMQ."""

import asyncio
import contextlib
import functools
import logging
import signal
from collections.abc import Iterator
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from asyncrl.concurrency.tasks import all_of, first_of
from asyncrl.config.agents import load_agent
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError, RunError
from asyncrl.log import log
from asyncrl.run.cores import usable_cores
from asyncrl.run.launch.children import Child, Process, job_for, keep_working
from asyncrl.run.launch.local import START_SECONDS, Spawn, run_workers, summary_from, until_served
from asyncrl.run.launch.start import Start, Watcher, prepared, worker_counts
from asyncrl.transport.addresses import Address
from asyncrl.transport.secret import new_secret

_SERVER_LOSSES = 5  # in a row, before it has reported any progress
_PATIENCE_SECONDS = 20.0


class _Host:
    """A Ray actor that runs one child on its node. The child dies with it."""

    async def start(self, job: dict[str, Any]) -> None:
        self._news: asyncio.Queue[tuple[str, Any]] = asyncio.Queue()
        if job["kind"] in ("server", "replica"):
            job["address"] = str(Address("tcp", ray.util.get_node_ip_address()))
        self._child = Child(job, self._tell, functools.partial(self._tell, "echo"))
        self._ending = asyncio.create_task(self._child.exited.wait())
        self._ending.add_done_callback(lambda _: self._tell("exit", self._child.status))

    async def news(self) -> list[tuple[str, Any]]:
        return [
            await self._news.get(),
            *(self._news.get_nowait() for _ in range(self._news.qsize())),
        ]

    async def signal(self, number: int) -> None:
        self._child.signal(number)

    def _tell(self, name: str, value: Any) -> None:
        self._news.put_nowait((name, value))


class _Remote(Process):
    """A child on another node. Losing the node counts as a kill."""

    def __init__(self, job: dict[str, Any], watcher: Watcher, resources: dict[str, Any]) -> None:
        super().__init__(job["name"], watcher.event)
        self._host: Any = ray.remote(_Host).options(**resources).remote()
        self._following = asyncio.create_task(self._follow(job, watcher, resources))

    def signal(self, number: int) -> None:
        if number == signal.SIGKILL:
            ray.kill(self._host)
        else:
            self._host.signal.remote(number)

    async def _follow(self, job: dict[str, Any], watcher: Watcher, resources: Any) -> None:
        self.status = -signal.SIGKILL
        try:
            starting = asyncio.ensure_future(self._host.start.remote(job))
            if not (await asyncio.wait([starting], timeout=_PATIENCE_SECONDS))[0]:
                wanted = {key: resources[key] for key in ("num_cpus", "num_gpus")}
                log.warning("waiting for a node with room", process=self.name, **wanted)
            await starting
            while True:
                for name, value in await self._host.news.remote():
                    if name == "exit":
                        self.status = value
                        return
                    watcher.echo(value) if name == "echo" else self.note(name, value)
        except ray.exceptions.RayTaskError as error:
            self.status, self.events["error"] = 1, str(error)
        except ray.exceptions.RayError as error:
            if not isinstance(error, ray.exceptions.RayActorError):
                self.status, self.events["error"] = 1, str(error)
        finally:
            self.exited.set()


async def run_on_ray(start: Start, address: str | None) -> dict[str, Any]:
    """If the server is lost, everything starts again from its last checkpoint."""
    counts = worker_counts(start.config)
    async with prepared(start) as (config, options):
        with _cluster(address, config.ray.cpus * (2 + config.ray.replicas + sum(counts.values()))):
            secret, losses = new_secret(), 0

            def spawn(name: str, **job: Any) -> Process:
                whole = job_for(name, config, secret=secret, **job)
                return _Remote(whole, start.watcher, _resources(config, job["kind"]))

            while True:
                async with spawn("server", kind="server", options=options) as server:
                    try:
                        helpers = [_help(config, counts, server, spawn)]
                        return await until_served(
                            summary_from(server, start.stop), helpers, start.stop
                        )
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


def _resources(config: Config, kind: str) -> dict[str, Any]:
    table, here = config.ray, ray.get_runtime_context().get_node_id()
    stays = kind == "server" and not table.shared_folder
    nodes = [
        node for node in ray.nodes() if node["Alive"] and (node["NodeID"] == here or not stays)
    ]
    gpus = {"learner": table.learner_gpus, "worker": table.worker_gpus}.get(kind, table.server_gpus)
    if gpus is None:  # Halves, so that one GPU is enough for the server and the learner.
        gpus = 0.5 if any(node["Resources"].get("GPU") for node in nodes) else 0
    strategy = NodeAffinitySchedulingStrategy(here, soft=False) if stays else "SPREAD"
    return {"num_cpus": table.cpus, "num_gpus": gpus, "scheduling_strategy": strategy}


@contextlib.contextmanager
def _cluster(address: str | None, cpus: float) -> Iterator[None]:
    local: Any = {"num_cpus": max(usable_cores(), int(cpus + 0.999)), "include_dashboard": False}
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
