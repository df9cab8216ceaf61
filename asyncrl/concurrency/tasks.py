"""Running coroutines side by side, so that none is left behind."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any


async def first_of(*awaitables: Awaitable[Any]) -> Any:
    """The outcome of the first to end. The others are cancelled and awaited.

    Unlike a `TaskGroup`, it raises the error itself and not a group of its many echoes.
    """
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await _cancel(tasks)
    return next(task for task in tasks if task in done).result()


async def all_of(*awaitables: Awaitable[Any]) -> list[Any]:
    """Like `gather`, but the first error cancels and awaits the others."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


def resolve(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    """Give the future its outcome, unless it was cancelled."""
    if future.done():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)


async def _cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
