"""Running a command on a loop, until it ends or is interrupted."""

import asyncio
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import typer
import uvloop

from asyncrl.concurrency.serial import SerialLoop
from asyncrl.concurrency.tasks import running
from asyncrl.concurrency.threads import start_thread
from asyncrl.log import log
from asyncrl.monitoring.stuck import place_of

Stop = asyncio.Future[str]
_ECHO_SECONDS = 0.2  # `timeout` and `make` pass on a signal that we got too
_UNHEARD_SECONDS = 5.0


def run_stoppably(command: Callable[[Stop], Awaitable[Any]], serial: bool = False) -> None:
    """The first Ctrl-C or SIGTERM resolves `stop`, and a later Ctrl-C cancels the command."""
    signalled: list[float] = []
    heard = threading.Event()

    async def guarded() -> None:
        loop = asyncio.get_running_loop()
        stop: Stop = loop.create_future()
        task = asyncio.ensure_future(command(stop))

        def on_signal(number: int) -> None:
            heard.set()
            signalled.append(time.monotonic())
            if not stop.done():
                stop.set_result("interrupt")
            elif number == signal.SIGINT and signalled[-1] - signalled[0] > _ECHO_SECONDS:
                task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, on_signal, number)
            _explain_unless_heard(number, heard)
        try:
            await task
        except asyncio.CancelledError:
            if not signalled:
                raise

    with asyncio.Runner(loop_factory=SerialLoop if serial else uvloop.new_event_loop) as runner:
        runner.run(guarded())
    if signalled:
        raise typer.Exit(130)


def _explain_unless_heard(number: int, heard: threading.Event) -> None:
    """Explain a signal that the loop has not handled. A hung call can block the loop's handler."""
    for_the_loop = signal.getsignal(number)
    thread = threading.get_ident()

    def explain() -> None:
        if not heard.wait(_UNHEARD_SECONDS):
            log.error("cannot stop or save until one call returns", at=place_of(thread))

    def handle(*arguments: Any) -> None:
        start_thread("signal", explain)
        if callable(for_the_loop):
            for_the_loop(*arguments)

    signal.signal(number, handle)


def run_until_interrupted(work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    async def command(stop: Stop) -> None:
        async with running(work()) as tasks:
            await asyncio.wait([*tasks, stop], return_when=asyncio.FIRST_COMPLETED)

    run_stoppably(command)
