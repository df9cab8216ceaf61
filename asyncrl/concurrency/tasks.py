"""Running coroutines side by side, in an `asyncio.TaskGroup`.

A bare group waits for all of its tasks, and wraps their errors in an `ExceptionGroup`. Here, tasks
mostly run until some other work ends. And callers expect the error itself, since a thousand actors
that lose their server all have the same cause.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Coroutine, Iterable
from typing import Any, TypeVar

from asyncrl.log import log

T = TypeVar("T")


@contextlib.asynccontextmanager
async def running(*coroutines: Coroutine[Any, Any, Any]) -> AsyncIterator[list[asyncio.Task[Any]]]:
    """Run coroutines as tasks until the block ends. If one raises, the block ends with its error.

    An error in a task's cleanup after the block is only logged, so that it does not hide the
    block's result.
    """
    has_ended = False

    async def run(coroutine: Coroutine[Any, Any, Any]) -> Any:
        try:
            return await awaited(coroutine)  # A group would ignore a stray cancellation.
        except Exception as error:
            if not has_ended:
                raise
            log.error("a task failed while it was being stopped", exc_info=error)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run(coroutine)) for coroutine in coroutines]
            try:
                yield tasks
            finally:
                has_ended = True
                for task in tasks:
                    task.cancel()
        return
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    finally:
        for coroutine in coroutines:  # A task that is cancelled at once never starts its own.
            coroutine.close()
    # Raising it here would otherwise replace its context with the cancellation of the block.
    raise first from (first.__cause__ if first.__suppress_context__ else first.__context__)


async def all_of(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await all of them, and return their results in order. The first error cancels the others."""
    async with running(*map(_as_coroutine, awaitables)) as tasks:
        return [await task for task in tasks]


async def awaited(awaitable: Awaitable[T]) -> T:
    """Await the user's code.

    A `CancelledError` that it raises by itself becomes an ordinary error.
    """
    try:
        return await awaitable
    except (asyncio.CancelledError, SystemExit) as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise as_ordinary(error) from error


def as_ordinary(error: BaseException) -> Exception:
    """Wrap exceptions such as `SystemExit`, so that they fail one call and not the whole loop."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError(repr(error))
    wrapped.__cause__ = error
    return wrapped


def resolve(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    """Give the future its outcome, unless it was cancelled."""
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


def _as_coroutine(awaitable: Awaitable[T]) -> Coroutine[Any, Any, T]:
    """A user's function may return a future, which a group does not take."""
    return awaitable if isinstance(awaitable, Coroutine) else asyncio.wait_for(awaitable, None)


async def despite_cancellation(work: Awaitable[Any]) -> None:
    """Finish work that has its own time limit, even if cancelled.

    The cancellation is raised after.
    """
    task = asyncio.ensure_future(work)
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation
    task.result()
