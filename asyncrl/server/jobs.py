"""The jobs of one name. Each task is one request, which its first result answers.

The `TaskPool` decides who gets which task, and when one is given up. This module adds the requests,
the timers and the announcements. A lease is a hold of the worker's session, so it ends when the
worker cancels it, finishes its task, or is lost.
"""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from asyncrl.errors import RemoteError, RequestError
from asyncrl.nests.nest import Nest
from asyncrl.protocol.bodies import JobsFinish, JobsSubmit, LeasedTask
from asyncrl.protocol.server_session import Request, Session
from asyncrl.protocol.stats import JobsStats
from asyncrl.server.leases import Lease, Task, TaskPool


class _Submitted(NamedTuple):
    task: Nest
    timeout: float | None
    reply: asyncio.Future[Nest]


class Jobs:
    def __init__(self, name: str, announce: Callable[[int], None]) -> None:
        self._name = name
        self._announce = announce
        self._announcing = False
        self._pool: TaskPool[_Submitted] = TaskPool()
        self._leases: dict[tuple[Session, int], Lease[_Submitted]] = {}

    @property
    def idle(self) -> bool:
        return not self._pool.tasks and not self._leases

    def stats(self) -> JobsStats:
        waiting = self._pool.waiting()
        return JobsStats(waiting=waiting, leased=len(self._pool.tasks) - waiting)

    def announce(self) -> None:
        """Announce how many tasks wait, once for all the changes in this turn of the loop."""

        def send() -> None:
            self._announcing = False
            self._announce(self._pool.waiting())

        if self._pool.waiting() and not self._announcing:
            self._announcing = True
            asyncio.get_running_loop().call_soon(send)

    def submit(self, request: Request) -> asyncio.Future[Nest]:
        body = request.read(JobsSubmit)
        attempts = body.attempts
        timeout = body.timeout
        if type(attempts) is not int or attempts < 1:
            raise RequestError(f"attempts must be a positive integer, not {attempts!r}")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise RequestError(f"timeout must be a positive number of seconds, not {timeout!r}")
        reply = asyncio.get_running_loop().create_future()
        task = Task(_Submitted(body.task, timeout, reply), attempts)
        reply.add_done_callback(lambda _: self._pool.remove(task))
        self._pool.add(task)
        self.announce()
        return reply

    def lease(self, request: Request) -> Nest:
        """A `LeasedTask`, or None if no task waits. The request's id names the lease."""
        while (lease := self._pool.lease(request.session)) and lease.task.payload.reply.done():
            self._pool.remove(lease.task)
        if lease is None:
            return None
        submitted = lease.task.payload
        timeout = submitted.timeout
        self._leases[request.session, request.id] = lease
        loop = asyncio.get_running_loop()
        timer = loop.call_later(min(timeout, 1e8), self._expire, lease) if timeout else None

        def settle(_: bool) -> None:
            del self._leases[request.session, request.id]
            if timer:
                timer.cancel()
            if not self._pool.end(lease, worker_lost=request.session.ended):
                self._give_up(lease, "its worker was lost")
            self.announce()

        request.hold(settle)
        return LeasedTask(submitted.task, timeout).as_nest()

    def finish(self, request: Request) -> None:
        body = request.read(JobsFinish)
        if lease := self._leases.get((request.session, body.lease)):
            error = None if body.failure is None else RemoteError(body.failure)
            self._answer(lease, body.result, error)
            request.session.confirm(body.lease)

    async def watch(self, request: Request) -> None:
        """Returns when the lease's task needs no more work."""
        if lease := self._leases.get((request.session, request.read(int))):
            await asyncio.wait([lease.task.payload.reply])

    def _expire(self, lease: Lease[_Submitted]) -> None:
        if lease.task in self._pool.tasks and not self._pool.expire(lease):
            self._give_up(lease, f"it took over its timeout, {lease.task.payload.timeout:g} s")
        self.announce()

    def _give_up(self, lease: Lease[_Submitted], cause: str) -> None:
        text = f"a task of {self._name!r} was given up after {lease.task.attempts} attempts"
        self._answer(lease, None, RemoteError(f"{text}; the last time, {cause}"))

    def _answer(self, lease: Lease[_Submitted], result: Nest, error: RemoteError | None) -> None:
        self._pool.remove(lease.task)
        if not (reply := lease.task.payload.reply).done():
            if error:
                reply.set_exception(error)
            else:
                reply.set_result(result)
