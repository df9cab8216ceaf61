"""The role of a worker: many actors on one client.

Beside its actors, a worker reports what they have done, and plays its share of each evaluation.
"""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any, NoReturn

import msgspec

from asyncrl import names
from asyncrl.client.client import Client, connect
from asyncrl.concurrency.busy import TaskClock, runnable_seconds
from asyncrl.concurrency.tasks import running
from asyncrl.config.agents import load_agent
from asyncrl.config.schema import Config
from asyncrl.errors import SessionLost
from asyncrl.log import log
from asyncrl.monitoring.stuck import StuckTasks
from asyncrl.reports import Tally, WorkerOrder, WorkerSeconds
from asyncrl.rollout.actor import Actor, environment_of
from asyncrl.rollout.environment import EnvironmentFailed, close_all, limit_on_inline_calls
from asyncrl.run.evaluation import work_on_evaluations
from asyncrl.run.joining import await_end
from asyncrl.run.roles.agent_servers import serving_replica
from asyncrl.run.roles.records import Closing, Emit, Healthy, Joined, WorkerRole
from asyncrl.run.roles.seeding import seed_worker, set_seeds_and_threads
from asyncrl.server.server import Server

_REPORT_SECONDS = 0.05
_LEAST_REPORT_SECONDS = 0.005
_MOST_STEP_RATE = 400_000  # Reports come so often that, at this rate, none spans two evaluations.
_HEALTHY_SECONDS = 10.0  # after which a worker that makes no steps has got past its start
_WARNING_SECONDS = 5.0  # All the actors lose a session together, and one warning is enough.


async def run_worker(role: WorkerRole, config: Config, emit: Emit) -> None:
    """Play until the run ends."""
    async with _local_replica(role, config) as replica:
        servers: list[str | Server] = list(role.servers)
        if replica:
            servers.append(replica)
        async with connect(servers, timeout=role.timeout, prefer=replica) as client:
            client.stay_with(client.identity if role.run is None else role.run)
            emit(Joined(client.identity))
            worker = _Worker(client, config, role.coroutine, emit)
            async with running(worker.work(replica)):
                await await_end(client)


@contextlib.asynccontextmanager
async def _local_replica(role: WorkerRole, config: Config) -> AsyncIterator[Server | None]:
    if config.rollout.inference != "local":
        yield None
        return
    devices = config.rollout.devices or [config.server.device]
    table = dataclasses.replace(config.server, device=devices[role.index % len(devices)])
    set_seeds_and_threads(config.seed, threads=1)
    async with serving_replica(dataclasses.replace(config, server=table), role.servers[0]) as local:
        yield local


class _Worker:
    def __init__(self, client: Client, config: Config, role: str, emit: Emit) -> None:
        self._client = client
        self._config = config
        self._role = role
        agent = load_agent(config.agent, config.import_paths)
        self._play = agent.role(role)
        self._plays_together = role == "play" and agent.plays_together
        self._emit = emit
        self._tally = Tally()
        self._warned_at = -math.inf
        self._stuck_actors = StuckTasks(config.server.stall_seconds)
        self._stuck_evaluation = StuckTasks(config.server.stall_seconds)

    async def work(self, replica: Server | None) -> None:
        count = self._config.rollout.concurrency
        first = await self._client.call(names.JOIN, count)
        seed_worker(self._config.seed, first)
        actors = [Actor(first + offset, self._config, self._tally) for offset in range(count)]
        players = [actors] if self._plays_together else actors
        try:
            with TaskClock() as tasks, limit_on_inline_calls(self._config):
                async with running(*self._side_tasks(), *map(self._act, players)):
                    try:
                        await self._keep_reporting(WorkerClocks(tasks, count, replica))
                    finally:
                        self._emit_closing()  # Evaluation episodes close theirs as they end.
        finally:
            await close_all(map(environment_of, actors), self._emit_closing)

    def _emit_closing(self) -> None:
        self._emit(Closing(self._config.env.close_timeout))

    def _side_tasks(self) -> list[Coroutine[Any, Any, None]]:
        config = self._config
        tasks: list[Coroutine[Any, Any, None]] = [self._stuck_actors.keep_looking()]
        if self._role == "play":
            tasks.append(work_on_evaluations(self._client, config, self._stuck_evaluation))
            tasks.append(self._stuck_evaluation.keep_looking())
        return tasks

    async def _act(self, actor: Actor | list[Actor]) -> NoReturn:
        with self._stuck_actors.watching_this_task():
            try:
                await self._play_on(actor)
            except ExceptionGroup as errors:  # An agent's tasks mostly share one cause.
                first = _first_of(errors)
        raise first

    async def _play_on(self, actor: Actor | list[Actor]) -> NoReturn:
        while True:
            try:
                if self._role == "play" and isinstance(actor, Actor):
                    await environment_of(actor).make_ahead()
                await self._play(self._client, self._config, actor)
            except* EnvironmentFailed:  # The agent may have run it in a TaskGroup.
                pass
            except* SessionLost as errors:
                self._warn_of(_first_of(errors))
            if self._tally.resumed:
                await self._tally.resumed.wait()
            else:
                await asyncio.sleep(0)

    def _warn_of(self, error: Exception) -> None:
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("actors start again in a new session", cause=str(error))

    async def _keep_reporting(self, clocks: "WorkerClocks") -> NoReturn:
        started = time.monotonic()
        is_healthy = False
        every_steps = self._config.eval.every_steps or math.inf
        interval = max(_LEAST_REPORT_SECONDS, min(_REPORT_SECONDS, every_steps / _MOST_STEP_RATE))
        order = WorkerOrder(pause=False, report_seconds=0.0)
        while True:
            await asyncio.sleep(max(interval, order.report_seconds))
            has_begun = self._tally.steps or time.monotonic() - started > _HEALTHY_SECONDS
            if has_begun and not is_healthy:
                is_healthy = True
                self._emit(Healthy())
            with contextlib.suppress(SessionLost):  # The counters went back to a checkpoint too.
                order = await self._report(clocks)
                if order.pause:
                    await self._pause()

    async def _report(self, clocks: "WorkerClocks") -> WorkerOrder:
        seconds = msgspec.structs.asdict(clocks.lap(self._tally))
        report = msgspec.structs.asdict(self._tally.take(self._role))
        report["stuck_actors"] = self._stuck_actors.description
        report["stuck_evaluation"] = self._stuck_evaluation.description
        answer = await self._client.call(names.REPORT, self._client.id, seconds, **report)
        return WorkerOrder(*answer)

    async def _pause(self) -> None:
        resumed = self._tally.resumed = asyncio.Event()
        try:
            await self._client.call(names.AWAIT_RESUME)
        finally:
            self._tally.resumed = None
            resumed.set()


def _first_of(error: Exception) -> Exception:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


class WorkerClocks:
    """Measures where a worker's time goes. Use it on the worker's loop."""

    def __init__(self, tasks: TaskClock, actors: int, replica: Server | None) -> None:
        self._tasks = tasks
        self._actors = actors
        self._replica = replica
        self._last = self._read()

    def lap(self, tally: Tally) -> WorkerSeconds:
        now = self._read()
        spent = now - self._last
        self._last = now
        awaited = tally.awaited_seconds / self._actors
        return msgspec.structs.replace(
            spent,
            blocked=tally.blocked_seconds,
            awaited=awaited,
            env=tally.blocked_seconds + awaited,
            # Its two clocks are not read at one instant, and a total must never fall.
            threads=max(0.0, spent.threads),
        )

    def _read(self) -> WorkerSeconds:
        cpu = time.process_time()
        keys = self._replica.stats()["keys"].values() if self._replica else ()
        return WorkerSeconds(
            wall=time.monotonic(),
            cpu=cpu,
            threads=cpu - time.thread_time(),
            loop=runnable_seconds(),
            tasks=self._tasks.seconds,
            model=max((key["forward_seconds"] for key in keys), default=0.0),
            inline=sum(key["forward_seconds"] for key in keys if key["inline"]),
        )
