"""A run's processes on a Ray cluster.

Each process has a host: a Ray actor that holds its share of a node, and runs it as a child. A host
outlives its children, so that no other job can take the room while a process restarts.
"""

import asyncio
import contextlib
import functools
import itertools
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from asyncrl.errors import RunError
from asyncrl.log import log
from asyncrl.run.launch.children import Child, Process
from asyncrl.run.launch.packing import Need, Plan
from asyncrl.run.launch.ray_room import to_share, worker_name
from asyncrl.run.launch.shipping import Module, unpack
from asyncrl.run.launch.start import Watcher
from asyncrl.transport.addresses import Address

_PATIENCE_SECONDS = 20.0
_STALL_SECONDS = 120.0  # in which no host comes up, although the plan had room for all
_CLOSE_SECONDS = 2.0


class _Host:
    """A Ray actor that runs one child at a time on its node. The child dies with it."""

    def __init__(self, modules: list[Module]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="asyncrl-code-")
        self._copies = unpack(modules, Path(self._folder.name))
        if self._copies:
            sys.path.insert(0, self._folder.name)  # The child takes this path.
        else:
            self._folder.cleanup()

    async def ready(self) -> None:
        pass

    async def start(self, job: dict[str, Any]) -> None:
        self._news: asyncio.Queue[tuple[str, Any]] = asyncio.Queue()
        if job["kind"] in ("server", "replica"):
            job["address"] = str(Address("tcp", ray.util.get_node_ip_address()))
        agent = job["config"]["agent"]
        job["config"]["agent"] = self._copies.get(agent, agent)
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

    async def close(self) -> None:
        self._folder.cleanup()

    def _tell(self, name: str, value: Any) -> None:
        self._news.put_nowait((name, value))


class Hosts:
    """The host of each process, by the process's name. Leaving the context ends them."""

    def __init__(self, needs: list[Need], modules: list[Module]) -> None:
        self._needs = {need.name: need for need in needs}
        self._modules = ray.put(modules)
        self._actor_class: Any = ray.remote(_Host)
        self._hosts: dict[str, Any] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        closing = [host.close.remote() for host in self._hosts.values()]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await asyncio.gather(*closing, return_exceptions=True)
        self.release()

    async def reserve(self, plan: Plan) -> bool:
        """Start every host on its node. False if another job got there first."""
        # The largest shares of a GPU go first, as the plan assumed.
        needs = sorted(self._needs.values(), key=lambda need: -need.resources.gpus)
        for _, alike in itertools.groupby(needs, key=lambda need: need.resources.gpus):
            hosts = [self._create(need, plan[need.name]) for need in alike]
            if not await _all_ready(hosts):
                self.release()
                return False
        return True

    def get(self, name: str) -> Any:
        """A host that was lost is replaced on any node, as soon as one has room."""
        if name not in self._hosts:
            self._create(self._needs[name], None)
        return self._hosts[name]

    def discard(self, name: str) -> None:
        if name in self._hosts:
            ray.kill(self._hosts.pop(name))

    def release(self) -> None:
        for name in list(self._hosts):
            self.discard(name)

    def _create(self, need: Need, node: str | None) -> Any:
        strategy: Any = "SPREAD"
        if need.node:
            strategy = NodeAffinitySchedulingStrategy(need.node, soft=False)
        elif node:
            strategy = NodeAffinitySchedulingStrategy(node, soft=True)
        placed = self._actor_class.options(
            num_cpus=to_share(need.resources.cpus),
            num_gpus=to_share(need.resources.gpus),
            scheduling_strategy=strategy,
        )
        self._hosts[need.name] = placed.remote(self._modules)
        return self._hosts[need.name]


async def _all_ready(hosts: list[Any]) -> bool:
    readies = [asyncio.ensure_future(host.ready.remote()) for host in hosts]
    waiting = set(readies)
    try:
        while waiting:
            done, waiting = await asyncio.wait(
                waiting, timeout=_STALL_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if not done:
                return False
            await asyncio.gather(*done)
    except ray.exceptions.RayError as error:
        raise RunError(
            "Ray could not start a process; check that each node is up, and has this version of "
            f"asyncrl.\n{error}"
        ) from None
    finally:
        for ready in readies:
            ready.cancel()
    return True


class Remote(Process):
    """A child on another node. Losing the node counts as a kill."""

    def __init__(self, job: dict[str, Any], watcher: Watcher, hosts: Hosts) -> None:
        super().__init__(job["name"], watcher.event)
        self._hosts = hosts
        is_worker = job["kind"] == "worker"
        self._host_name = worker_name(job["role"], job["index"]) if is_worker else self.name
        self._host = hosts.get(self._host_name)
        self._starting = asyncio.ensure_future(self._host.start.remote(job))
        self._following = asyncio.create_task(self._follow(watcher))

    def signal(self, number: int) -> None:
        if self.exited.is_set():
            return
        if number == signal.SIGKILL and not self._starting.done():
            self._hosts.discard(self._host_name)  # It may be waiting for room, and never answer.
        else:
            self._host.signal.remote(number)

    async def _follow(self, watcher: Watcher) -> None:
        try:
            self.status = await self._relay(watcher)
        except ray.exceptions.RayError as error:
            self._hosts.discard(self._host_name)
            if isinstance(error, ray.exceptions.RayActorError):
                self.status = -signal.SIGKILL
            else:
                self.status = 1
                self.events["error"] = str(error)
        finally:
            self.exited.set()

    async def _relay(self, watcher: Watcher) -> int:
        """Pass on the child's events and output, and return its status."""
        started, _ = await asyncio.wait([self._starting], timeout=_PATIENCE_SECONDS)
        if not started:
            log.warning("waiting for a node with room", name=self.name)
        await self._starting
        while True:
            for name, value in await self._host.news.remote():
                if name == "exit":
                    return value
                if name == "echo":
                    watcher.echo(value)
                else:
                    self.note(name, value)
