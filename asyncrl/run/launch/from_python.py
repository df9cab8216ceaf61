"""`asyncrl.train`: a whole run inside the caller's own program."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any

import msgspec

from asyncrl.concurrency.serial import SerialLoop
from asyncrl.concurrency.tasks import resolve, running
from asyncrl.concurrency.threads import in_thread
from asyncrl.config.ineffective import Command, warn_of_ineffective
from asyncrl.config.loading import checked
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError, Error
from asyncrl.monitoring.records import Line, Summary
from asyncrl.output import unblocked_stderr
from asyncrl.run.launch.launcher import Watcher
from asyncrl.run.launch.local import run_in_children, run_serially
from asyncrl.run.launch.start import PathLike, Start
from asyncrl.run.roles.records import Event, Measured

Stop = asyncio.Future[str]
StartWith = Callable[[Stop, Watcher], Start]


async def train(
    config: Config,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    init_from: PathLike | None = None,
    serial: bool = False,
    on_metrics: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Run a server, a learner and workers until a `[stop]` rule holds, and return the summary.

    `out` is the run's folder. With `resume`, a run that is there goes on from its last
    checkpoint. With `serial`, all of it runs in one thread of this process, repeatably.
    `on_metrics` gets each line of the metrics on the caller's loop, and stops the run by returning
    true. Cancelling this stops the run with a checkpoint; cancelling again kills it.
    """
    if not (on_metrics is None or callable(on_metrics)):
        raise ConfigError(f"on_metrics takes a function, not a {type(on_metrics).__name__}")
    stop: Stop = asyncio.get_running_loop().create_future()
    listener = _Listener(on_metrics, stop)

    async def run() -> Summary:
        with unblocked_stderr():
            command: Command = "train --serial" if serial else "train"
            warn_of_ineffective(checked(config), command)
            start_with = functools.partial(Start, config, out, resume, init_from)
            return await (_in_a_thread if serial else _in_children)(start_with, listener)

    training = asyncio.create_task(run())
    try:
        summary = await asyncio.shield(training)
    except asyncio.CancelledError:
        resolve(stop, "interrupt", None)
        with contextlib.suppress(Error):
            await training
        raise
    except Error:
        listener.raise_its_error()
        raise
    listener.raise_its_error()
    return msgspec.structs.asdict(summary)


class _Listener:
    """Calls the caller's `on_metrics`.

    If that raises, the run is saved, and then the error raised.
    """

    def __init__(self, on_metrics: Callable[[dict[str, Any]], object] | None, stop: Stop) -> None:
        self.stop = stop
        self._on_metrics = on_metrics
        self._error: Exception | None = None

    async def hear(self, line: Line) -> None:
        if self._on_metrics is None or self._error:
            return
        try:
            answer = self._on_metrics(dict(line))
            if await answer if inspect.isawaitable(answer) else answer:
                resolve(self.stop, "callback", None)
        except Exception as error:
            self._error = error
            resolve(self.stop, "failure", None)

    def raise_its_error(self) -> None:
        if self._error:
            raise self._error


class _Lines(Watcher):
    def __init__(self, on_line: Callable[[Line], None]) -> None:
        self._on_line = on_line

    def on_event(self, event: Event) -> None:
        if isinstance(event, Measured):
            self._on_line(event.line)


async def _in_children(start_with: StartWith, listener: _Listener) -> Summary:
    """Run in child processes. The listener gets every line, but the run does not wait for it."""
    lines: asyncio.Queue[Line] = asyncio.Queue()

    async def pass_lines_on() -> None:
        while True:
            await listener.hear(await lines.get())
            lines.task_done()

    async with running(pass_lines_on()):
        summary = await run_in_children(start_with(listener.stop, _Lines(lines.put_nowait)))
        await lines.join()
    return summary


async def _in_a_thread(start_with: StartWith, listener: _Listener) -> Summary:
    """Run serially.

    The run waits for the listener at each line, so that a stop is repeatable too.
    """
    callers_loop = asyncio.get_running_loop()
    loop = SerialLoop()
    stop: Stop = loop.create_future()

    def on_line(line: Line) -> None:
        with contextlib.suppress(concurrent.futures.CancelledError):
            asyncio.run_coroutine_threadsafe(listener.hear(line), callers_loop).result()
        if listener.stop.done():
            resolve(stop, listener.stop.result(), None)

    def pass_interrupt_on(_: object) -> None:
        if listener.stop.result() == "interrupt":
            _on_loop(loop, resolve, stop, "interrupt", None)

    listener.stop.add_done_callback(pass_interrupt_on)
    with _keeping_torchs_threads():
        return await _run_on(loop, run_serially(start_with(stop, _Lines(on_line))))


async def _run_on(loop: SerialLoop, work: Coroutine[Any, Any, Summary]) -> Summary:
    """Run the loop in a thread of its own, and then close it. Cancelling this cancels the work."""

    async def finish(task: Awaitable[Summary]) -> Summary:
        return await task

    def run() -> Summary:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(finish(task))

    task = loop.create_task(work)
    outcome = in_thread("serial", run)
    try:
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        _on_loop(loop, task.cancel)
        await asyncio.gather(outcome, return_exceptions=True)
        raise


def _on_loop(loop: SerialLoop, function: Callable[..., object], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # The run is over, and its loop has closed.
        loop.call_soon_threadsafe(function, *args)


@contextlib.contextmanager
def _keeping_torchs_threads() -> Iterator[None]:
    """Restore torch's number of threads, which a serial run sets to one for the whole process."""
    torch = sys.modules.get("torch")
    threads = torch and torch.get_num_threads()
    try:
        yield
    finally:
        if torch:
            torch.set_num_threads(threads)
