"""Everything that a server serves, by name: finds what answers each request.

The request `service.action` is answered by the method `action` of that service. For example,
`queue.put` to "episodes" calls `queues["episodes"].put(request)`. The requests `server.*` are
methods of `Services` itself. So a new request needs a member of `Op`, a method of that name, and,
if its body has several fields, a record in `protocol.bodies`.
"""

import functools
import inspect
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from asyncrl.concurrency.busy import runnable_seconds
from asyncrl.concurrency.tasks import awaited
from asyncrl.concurrency.threads import Threads
from asyncrl.errors import RemoteError, RequestError, raised_by, unknown_name
from asyncrl.nests.nest import Nest, snapshot
from asyncrl.protocol.bodies import FunctionCall, ServerCheckpoint
from asyncrl.protocol.handshake import Catalog, catalog_as_nest
from asyncrl.protocol.limits import Limits
from asyncrl.protocol.messages import Op
from asyncrl.protocol.server_session import Request
from asyncrl.protocol.stats import ServerStats
from asyncrl.server.archive import Archive
from asyncrl.server.inference.key import Key
from asyncrl.server.jobs import Jobs
from asyncrl.server.queues import Queue
from asyncrl.server.replays import ServedReplay
from asyncrl.server.store import Store

_SERVICE_AND_ACTION = {op.value: tuple(op.split(".")) for op in Op if op != Op.INFER}
_ON_REPLICAS = ("server", "model", "function")


class Services:
    announce: Callable[[str, str, int], None]
    clients: Mapping[str, object]
    """The `Frontend` sets `announce` and `clients`."""

    def __init__(self, archive: Archive, limits: Limits, primary_address: str | None) -> None:
        self.address = ""
        self.read_only_clients: dict[str, str] = {}
        """The clients that may no longer publish, commit or take checkpoints, with the reason."""
        self.keys: dict[str, Key] = {}
        self.functions: dict[str, Function] = {}
        self.queues: dict[str, Queue] = {}
        self.replays: dict[str, ServedReplay] = {}
        self.jobs: dict[str, Jobs] = {}
        self.store = Store(limits.store_bytes)
        self._archive = archive
        self._primary_address = primary_address
        self._sweep_at = 0
        self._started = time.perf_counter()
        self._named: dict[str, Mapping[str, object]] = {
            "model": self.keys,
            "function": self.functions,
            "queue": self.queues,
            "replay": self.replays,
            "jobs": self.jobs,
        }

    def answer(self, request: Request, name: str) -> Any:
        """Run a request. Returns a nest that nothing will change, or an awaitable of one."""
        return self._handler(request.op, name)(request)

    def _handler(self, op: str, name: str) -> Callable[[Request], Any]:
        if op not in _SERVICE_AND_ACTION:
            raise RequestError(f"unknown request {op!r}")
        service, action = _SERVICE_AND_ACTION[op]
        if self._primary_address and service not in _ON_REPLICAS:
            raise RequestError(
                f"{self.address} is a replica and has no {service}; "
                f"put {self._primary_address} first among the client's addresses"
            )
        if service == "jobs" and name not in self.jobs:
            self._sweep_jobs()
            self.jobs[name] = Jobs(name, functools.partial(self.announce, "jobs", name))
        if service not in self._named:
            return getattr(self.store if service == "store" else self, action)
        if name not in self._named[service]:
            raise unknown_name(service, name, self.address, self._named[service])
        return getattr(self._named[service][name], action)

    def _sweep_jobs(self) -> None:
        """Drop the idle job lists, each time that the number of lists has doubled."""
        if len(self.jobs) > self._sweep_at:
            for idle in [name for name, jobs in self.jobs.items() if jobs.idle]:
                del self.jobs[idle]
            self._sweep_at = 2 * len(self.jobs)

    def catalog(self) -> Catalog:
        keys = {name: key.entry() for name, key in self.keys.items()}
        return dict.fromkeys(self.functions) | keys

    def on_subscription(self, service: str, name: str) -> None:
        """Announce again, since a change may have come while the subscription was on its way."""
        if service == "model" and name in self.keys and self.keys[name].entry().ready:
            self.keys[name].announce()
        elif service == "jobs" and name in self.jobs:
            self.jobs[name].announce()

    def describe(self, request: Request) -> Nest:
        return catalog_as_nest(self.catalog())

    def stats(self, request: Request) -> Nest:
        return msgspec.to_builtins(self.read_stats())

    def read_stats(self) -> ServerStats:
        return ServerStats(
            address=self.address,
            seconds=time.perf_counter() - self._started,
            loop_seconds=runnable_seconds(),
            clients=len(self.clients),
            keys={name: key.batcher.stats() for name, key in self.keys.items()},
            queues={name: queue.stats() for name, queue in self.queues.items()},
            replays={name: replay.stats() for name, replay in self.replays.items()},
            jobs={name: jobs.stats() for name, jobs in self.jobs.items() if not jobs.idle},
            store=self.store.stats(),
        )

    def commit(self, request: Request) -> None:
        self._commit(request.session.client, request.read(dict))
        request.session.commits = True

    async def checkpoint(self, request: Request) -> str:
        body = request.read(ServerCheckpoint)
        self._archive.check(body.name)
        await self._archive.idle()
        self._commit(request.session.client, body.store)
        return await self.take_checkpoint(body.name)

    async def take_checkpoint(self, name: str | None) -> str:
        self._archive.check(name)
        await self._archive.idle()
        store = self.store.values
        return await self._archive.take(self.keys.values(), self.replays, store, name)

    def _commit(self, client: str, changes: Mapping[str, Nest]) -> None:
        if reason := self.read_only_clients.get(client):
            raise RequestError(reason)
        self.store.set_all(changes)
        for key in self.keys.values():
            key.commit(client)


_THREADS = 256  # blocked calls to one function before the next has to wait


class Function:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function
        self._on_loop = inspect.iscoroutinefunction(function)
        self.threads = Threads(name, _THREADS)

    async def call(self, request: Request) -> Nest:
        call = request.read(FunctionCall)
        run = functools.partial(self._function, *call.args, **call.kwargs)
        try:
            result = run() if self._on_loop else await self.threads.run(run)
            if inspect.isawaitable(result):
                result = await awaited(result)
        except Exception as error:
            raise raised_by(repr(self._name), error) from None
        try:
            return snapshot(result)
        except RequestError as error:
            raise RemoteError(f"{self._name!r} returned a bad result: {error}") from None
