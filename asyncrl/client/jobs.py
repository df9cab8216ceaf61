"""A handle to the jobs of one name: submitting tasks, and working on them.

Each submitted task is one request, whose reply is its result. A worker asks for a *lease* on a
task, runs its handler, and sends the result. A worker that finds no task waits for the server to
announce one. While a handler runs, a second request watches whether its task is still wanted.
"""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import NoReturn, TypeAlias

from asyncrl.client.announcements import Announcements, Watch
from asyncrl.client.connection import Connection
from asyncrl.client.requests import Reply, exchange, refuse, request
from asyncrl.concurrency.tasks import all_of, awaited, running
from asyncrl.errors import Error, RemoteError, RequestError, raised_by
from asyncrl.nests.codec import Frames, encode
from asyncrl.nests.nest import Nest
from asyncrl.protocol.bodies import JobsFinish, JobsSubmit, LeasedTask, read
from asyncrl.protocol.messages import Op
from asyncrl.protocol.pending import Pending

Handler: TypeAlias = Callable[[Nest], Awaitable[Nest]]
_QUICK_SECONDS = 0.1  # A task that ends sooner is not worth a request to hear of its withdrawal.


class JobsHandle:
    def __init__(self, connection: Connection, announcements: Announcements, name: str) -> None:
        self._connection = connection
        self._announcements = announcements
        self._name = name

    def map(
        self,
        tasks: Iterable[Nest],
        *,
        attempts: int = 3,
        timeout: float | None = None,
        return_exceptions: bool = False,
    ) -> Reply[list[Nest]]:
        """One result for each task, in order. Cancelling this, or an error, withdraws the rest.

        A task runs again if its worker is lost or takes over `timeout` seconds, up to `attempts`
        times in all. The first result counts. A task whose handler raises is not run again.
        """
        try:
            bodies = [encode(JobsSubmit(task, attempts, timeout).as_nest()) for task in tasks]
        except RequestError as error:
            return refuse(error)
        return self._in_order(bodies, return_exceptions)

    async def as_completed(
        self,
        tasks: Iterable[Nest],
        *,
        attempts: int = 3,
        timeout: float | None = None,
        return_exceptions: bool = False,
    ) -> AsyncGenerator[Nest, None]:
        """Like `map`, but yields each result as it arrives."""
        bodies = [encode(JobsSubmit(task, attempts, timeout).as_nest()) for task in tasks]
        async with contextlib.aclosing(self._outcomes(bodies, return_exceptions)) as outcomes:
            async for _, result in outcomes:
                yield result

    async def work(self, handler: Handler, concurrency: int = 1) -> NoReturn:
        """Run an async handler on leased tasks, `concurrency` at a time, until cancelled.

        A handler is cancelled when its task is withdrawn, or answered by another worker. A handler
        that is over its task's timeout keeps running, but no longer counts towards `concurrency`.
        """
        if not isinstance(concurrency, int) or concurrency < 1:
            raise RequestError(f"concurrency must be a positive integer, not {concurrency!r}")
        attempts: set[asyncio.Task[None]] = set()
        polling = asyncio.Lock()

        async def keep_working(watch: Watch) -> None:
            while True:
                if not (lease := await self._lease()):
                    async with polling:  # One idle loop asks for all.
                        while not (lease := await self._lease()):
                            await watch.next()
                leased, pending = lease
                attempt = asyncio.create_task(self._attempt(handler, leased.task, pending))
                attempts.add(attempt)
                attempt.add_done_callback(functools.partial(end, pending))
                await asyncio.wait([attempt], timeout=leased.timeout)

        def end(lease: Pending, attempt: asyncio.Task[None]) -> None:
            attempts.discard(attempt)
            if attempt.cancelled() or attempt.exception():
                self._connection.cancel(lease)

        with self._announcements.watch("jobs", self._name) as watch:
            try:
                await all_of(keep_working(watch) for _ in range(concurrency))
            finally:
                for attempt in attempts:
                    attempt.cancel()
                await asyncio.gather(*attempts, return_exceptions=True)
        raise AssertionError

    async def _in_order(self, bodies: list[Frames], return_exceptions: bool) -> list[Nest]:
        results = {i: result async for i, result in self._outcomes(bodies, return_exceptions)}
        return [results[index] for index in range(len(bodies))]

    async def _outcomes(
        self, bodies: list[Frames], return_exceptions: bool
    ) -> AsyncGenerator[tuple[int, Nest], None]:
        arrived: asyncio.Queue[tuple[int, Nest, Error | None]] = asyncio.Queue()
        unanswered: dict[int, Pending] = {}

        def done(index: int, result: Nest, error: Error | None) -> None:
            del unanswered[index]
            arrived.put_nowait((index, result, error))

        try:
            for index, body in enumerate(bodies):
                pending = Pending(Op.JOBS_SUBMIT, self._name, body, functools.partial(done, index))
                unanswered[index] = pending
                self._connection.submit(pending)
            for _ in bodies:
                index, result, error = await arrived.get()
                if error and not (return_exceptions and isinstance(error, RemoteError)):
                    raise error
                yield index, error or result
        finally:
            for pending in reversed(unanswered.values()):
                self._connection.cancel(pending)

    async def _lease(self) -> tuple[LeasedTask, Pending] | None:
        """A task, if one waits, and the request that holds its lease."""
        reply, pending = await exchange(self._connection, Op.JOBS_LEASE, self._name, encode(None))
        if reply is None:
            return None
        return read(LeasedTask, reply, f"the reply to {Op.JOBS_LEASE}"), pending

    async def _attempt(self, handler: Handler, task: Nest, lease: Pending) -> None:
        async def withdrawn() -> None:
            await asyncio.sleep(_QUICK_SECONDS)
            await request(self._connection, Op.JOBS_WATCH, self._name, lease.id)

        async def handle() -> tuple[Nest, str | None]:
            try:
                result = handler(task)
                return await awaited(result) if inspect.isawaitable(result) else result, None
            except Exception as error:
                return None, str(raised_by(f"the handler of {self._name!r}", error))

        async def finish(result: Nest, failure: str | None) -> None:
            text = failure and failure.encode(errors="backslashreplace").decode()
            body = JobsFinish(lease.id, result, text)
            await request(self._connection, Op.JOBS_FINISH, self._name, body.as_nest())

        async with running(handle(), withdrawn()) as tasks:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        handling = tasks[0]
        if handling not in done:
            self._connection.cancel(lease)
            return
        try:
            await finish(*handling.result())
        except RequestError as error:
            await finish(None, f"the handler of {self._name!r} returned a bad result: {error}")
