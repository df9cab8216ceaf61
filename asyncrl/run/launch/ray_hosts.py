"""A run's processes on a Ray cluster.

Each process has a host: a Ray actor that holds its share of a node, and runs it as a child. A host
outlives its children, so that no other job can take the room while a process restarts.
"""

import asyncio
import contextlib
import itertools
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any, Self

import msgspec
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from asyncrl.errors import RunError
from asyncrl.log import log
from asyncrl.output import MOST_WAITING_BYTES, warn_of_dropped
from asyncrl.run.launch.child_process import Child
from asyncrl.run.launch.launcher import Launched, Watcher
from asyncrl.run.launch.packing import Need, Placement
from asyncrl.run.launch.ray_room import to_share, worker_name
from asyncrl.run.launch.shipping import Module, unpack
from asyncrl.run.roles.records import (
    Assignment,
    Event,
    Failed,
    Measured,
    ReplicaRole,
    ServerRole,
    WorkerRole,
)
from asyncrl.transport.addresses import Address

_PATIENCE_SECONDS = 20.0
_STALL_SECONDS = 120.0  # in which no host comes up, although the plan had room for all
_CLOSE_SECONDS = 2.0


class _Exited(msgspec.Struct, frozen=True):
    status: int


class _Dropped(msgspec.Struct, frozen=True):
    lines: int


_Item = Event | str | _Exited | _Dropped
"""A string is a line of the child's output."""


class _News(Watcher):
    """What a host's child has done, until the supervisor asks for it, which it may never do."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._items: list[_Item] = []
        self._bytes = 0
        self._dropped = 0
        self._has_items = asyncio.Event()

    def add(self, item: _Item) -> None:
        if self._bytes > MOST_WAITING_BYTES:
            kept = [one for one in self._items if not isinstance(one, str | Measured)]
            self._dropped += len(self._items) - len(kept)
            self._items = list(kept)
            self._bytes = 0
        self._items.append(item)
        self._bytes += len(str(item))
        self._has_items.set()

    def on_event(self, event: Event) -> None:
        self.add(event)

    def on_output(self, line: str) -> None:
        self._loop.call_soon_threadsafe(self.add, line)

    async def take(self) -> list[_Item]:
        """All that there is, once there is any."""
        await self._has_items.wait()
        self._has_items.clear()
        dropped, self._dropped = self._dropped, 0
        items, self._items = self._items, []
        self._bytes = 0
        return [_Dropped(dropped), *items] if dropped else items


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

    async def start(self, assignment: Assignment) -> None:
        self._news = _News()
        role = assignment.role
        if isinstance(role, ServerRole | ReplicaRole):
            address = str(Address("tcp", ray.util.get_node_ip_address()))
            listening = msgspec.structs.replace(role.listening, address=address)
            assignment.role = msgspec.structs.replace(role, listening=listening)
        agent = assignment.config["agent"]
        assignment.config["agent"] = self._copies.get(agent, agent)
        self._child = Child(assignment, self._news)
        self._ending = asyncio.create_task(self._child.exited.wait())
        self._ending.add_done_callback(lambda _: self._news.add(_Exited(self._child.status)))

    async def news(self) -> list[_Item]:
        return await self._news.take()

    async def request_stop(self, cause: str) -> None:
        self._child.request_stop(cause)

    async def kill(self) -> None:
        self._child.kill()

    async def close(self) -> None:
        self._folder.cleanup()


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

    async def reserve(self, plan: Placement) -> bool:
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


class Remote(Launched):
    """A child on another node. Losing the node counts as a kill."""

    def __init__(self, assignment: Assignment, watcher: Watcher, hosts: Hosts) -> None:
        role = assignment.role
        super().__init__(role.name, watcher)
        self._hosts = hosts
        self._host_name = role.name
        if isinstance(role, WorkerRole):
            self._host_name = worker_name(role.coroutine, role.index)
        self._host = hosts.get(self._host_name)
        self._starting = asyncio.ensure_future(self._host.start.remote(assignment))
        self._following = asyncio.create_task(self._follow())

    def request_stop(self, cause: str) -> None:
        if not self.exited.is_set():
            self._host.request_stop.remote(cause)

    def kill(self) -> None:
        if self.exited.is_set():
            return
        if self._starting.done():
            self._host.kill.remote()
        else:
            self._hosts.discard(self._host_name)  # It may be waiting for room, and never answer.

    async def _follow(self) -> None:
        try:
            self.status = await self._relay()
        except ray.exceptions.RayError as error:
            self._hosts.discard(self._host_name)
            if isinstance(error, ray.exceptions.RayActorError):
                self.status = -signal.SIGKILL
            else:
                self.status = 1
                self.hear(Failed(str(error)))
        finally:
            self.exited.set()

    async def _relay(self) -> int:
        """Pass on the child's events and output, and return its status."""
        started, _ = await asyncio.wait([self._starting], timeout=_PATIENCE_SECONDS)
        if not started:
            log.warning("waiting for a node with room", name=self.name)
        await self._starting
        while True:
            for item in await self._host.news.remote():
                if isinstance(item, _Exited):
                    return item.status
                if isinstance(item, _Dropped):
                    warn_of_dropped(self.name, item.lines)
                elif isinstance(item, str):
                    self._watcher.on_output(item)
                else:
                    self.hear(item)
