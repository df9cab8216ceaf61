"""Finding where code has been standing still: a task in one await, or a loop in one call."""

import asyncio
import contextlib
import gc
import itertools
import sys
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, MutableMapping
from types import FrameType
from typing import Any, NamedTuple

from asyncrl.concurrency.clocks import ListeningClock
from asyncrl.concurrency.threads import start_thread
from asyncrl.log import log

_LOOKS = 15  # in each period of patience
_WAITS_FOR_TASKS = "wait", "wait_for", "TaskGroup.__aexit__"

_watched_ancestor: MutableMapping[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
"""For each task, the watched task that has started it, directly or through others."""


class _Wait(NamedTuple):
    awaitable: object
    """The innermost awaitable.

    Each `await` makes a new one, so an unchanged one means no progress.
    """
    since: float


class StuckTasks:
    """Finds tasks that stay in one await of the user's own code.

    A wait inside asyncrl does not count. Such a wait has a timeout, or is for another part of the
    run, which has its own watch. A task that waits for other tasks counts only once all the tasks
    that it has started stand still too.
    """

    def __init__(self, seconds: float) -> None:
        self.description = ""
        """A description of the tasks that were stuck at the last look."""
        self._seconds = seconds
        self._watched: set[asyncio.Task[Any]] = set()
        self._waits: dict[asyncio.Task[Any], _Wait] = {}
        """What each task on the loop was waiting for, at the last look."""

    @contextlib.contextmanager
    def watching_this_task(self) -> Iterator[None]:
        task = asyncio.current_task()
        assert task is not None
        self._watched.add(task)
        _watched_ancestor[task] = weakref.ref(task)
        if task.get_loop().get_task_factory() is None:
            task.get_loop().set_task_factory(_task_with_ancestor)
        try:
            yield
        finally:
            self._watched.discard(task)

    async def keep_looking(self) -> None:
        interval = self._seconds / _LOOKS
        clock = ListeningClock(interval)
        while True:
            await asyncio.sleep(interval)
            self._look(clock.read())

    def _look(self, now: float) -> None:
        before, self._waits = self._waits, {}
        # Python 3.11 can crash on reading what a running coroutine awaits, so not this task.
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks if self._watched else ():
            _, awaitable = _stack_of(task)
            last = before.get(task)
            if last and awaitable is not None and last.awaitable is awaitable:
                self._waits[task] = last
            else:
                self._waits[task] = _Wait(awaitable, now)
        still = {task for task, wait in self._waits.items() if now - wait.since > self._seconds}
        places = self._places_of(still) if still & self._watched else []
        others = f", and so have {len(places) - 1:,} more" if len(places) > 1 else ""
        waited = f"it has waited over {self._seconds:g} s"
        self.description = f"{waited} at {places[0]}{others}" if places else ""

    def _places_of(self, still: set[asyncio.Task[Any]]) -> list[str]:
        started_by: defaultdict[object, set[asyncio.Task[Any]]] = defaultdict(set)
        for task in filter(_runs_users_code, self._waits.keys() - self._watched):
            if ancestor := _watched_ancestor.get(task):
                started_by[ancestor()].add(task)
        suspects = still & self._watched
        for task in list(filter(_waits_for_tasks, suspects)):
            if started_by[task] <= still:
                suspects |= started_by[task]
        return sorted(filter(None, map(_users_await, suspects)))


def _task_with_ancestor(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
    """A task factory. Python 3.11 has no other public way to know who has started a task."""
    task = asyncio.Task(coroutine, loop=loop, **options)
    parent = asyncio.current_task(loop)
    if parent in _watched_ancestor:
        _watched_ancestor[task] = _watched_ancestor[parent]
    return task


def _stack_of(task: asyncio.Task[Any]) -> tuple[list[FrameType], Any]:
    """A task's frames, outermost first, and what the innermost awaits."""
    frames: list[FrameType] = []
    coroutine: Any = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    return frames, coroutine


def _runs_users_code(task: asyncio.Task[Any]) -> bool:
    """Whether the task was started on a coroutine of the user's."""
    frames, _ = _stack_of(task)
    packages = [_package_of(frame) for frame in frames if not _is_standard(frame)]
    return bool(packages) and packages[0] != "asyncrl"


def _waits_for_tasks(task: asyncio.Task[Any]) -> bool:
    frames, awaitable = _stack_of(task)
    innermost = itertools.takewhile(_is_standard, reversed(frames))
    if any(frame.f_code.co_qualname in _WAITS_FOR_TASKS for frame in innermost):
        return True
    # The awaitable of a plain future refers to it. That of a task or a `gather` has a subclass.
    return asyncio.Future not in map(type, gc.get_referents(awaitable))


def _users_await(task: asyncio.Task[Any]) -> str | None:
    """The line at which the task waits, or None if it waits in asyncrl or for other tasks."""
    frames = [frame for frame in _stack_of(task)[0] if not _is_standard(frame)]
    if not frames or _package_of(frames[-1]) == "asyncrl" or _waits_for_tasks(task):
        return None
    return _place(frames[-1])


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}, in {frame.f_code.co_name}"


def place_of(thread: int) -> str:
    """The line that a thread is on.

    Inside the standard library, it is the line that called that.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[thread])]
    return _place(next((frame for frame in frames if not _is_standard(frame)), frames[0]))


def _is_standard(frame: FrameType) -> bool:
    return _package_of(frame) in sys.stdlib_module_names


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


@contextlib.asynccontextmanager
async def watching_loop(seconds: float) -> AsyncIterator[None]:
    """Log where this loop is, if one call blocks it for that long."""
    loop = asyncio.get_running_loop()
    thread = threading.get_ident()
    ended = threading.Event()

    def watch() -> None:
        turned = threading.Event()
        turned.set()
        missed = 0  # Counting looks, and not seconds, ignores a time when the process was stopped.
        while not ended.wait(seconds / _LOOKS):
            missed = 0 if turned.is_set() else missed + 1
            if missed == 0:
                turned.clear()
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(turned.set)
            elif missed == _LOOKS:
                log.warning("one call holds the loop up", seconds=seconds, at=place_of(thread))

    start_thread("loop-watch", watch)
    try:
        yield
    finally:
        ended.set()
