"""A time limit for calls that block the main thread, where the loop's timers cannot run.

A watcher looks at the call that is under way. Once the call has lasted too long, a signal raises
`TimeoutError` inside it. Native code may ignore the signal, and then the watcher kills the process.

Native code may also hold the interpreter's lock, so the watcher cannot be a thread. It is this
file, run as a small process that imports only the standard library.
"""

import contextlib
import mmap
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
from collections.abc import Coroutine, Generator, Iterator
from typing import Any

_SIGNAL = signal.SIGVTALRM  # Simulators use SIGALRM for limits of their own.
_LOOKS = 10  # in each limit. Counting looks leaves out a time when the whole run was stopped.
_LONGEST_SECONDS = 1e6
_GRACE_SECONDS = 10.0
_BYTES = 16  # the call that is under way, and the one that the watcher means


class _UnderWay:
    """The mark of the current call, in memory that the watcher shares.

    Before a call, set `call[0]` to a positive number that differs from the last. After it, set
    `call[0]` to 0. If it is negative by then, the call was interrupted, and the caller must raise
    `error()`.
    """

    def __init__(self) -> None:
        self.call: Any = [0.0]
        self.cause = ""

    def error(self) -> TimeoutError:
        return TimeoutError(self.cause)


under_way = _UnderWay()


@types.coroutine
def interruptible(coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Await a coroutine, so that the limit holds for each stretch between two of its awaits."""
    resume: Any = coroutine.send
    value: Any = None
    while True:
        call = under_way.call
        call[0] = time.perf_counter()
        try:
            awaited = resume(value)
        except StopIteration as done:
            if call[0] < 0:
                raise under_way.error() from None
            return done.value
        finally:
            call[0] = 0.0
        try:
            resume, value = coroutine.send, (yield awaited)
        except BaseException as error:
            resume, value = coroutine.throw, error


@contextlib.contextmanager
def interrupting(seconds: float, setting: str) -> Iterator[None]:
    """Run a watcher for the duration of the context. `setting` names the limit in errors."""
    if threading.current_thread() is not threading.main_thread():  # Only it handles signals.
        yield
        return
    under_way.cause = f"it took over {setting}, {seconds:g} s"
    with contextlib.ExitStack() as undo:
        shared = undo.enter_context(tempfile.TemporaryFile())
        shared.truncate(_BYTES)
        undo.callback(setattr, under_way, "call", under_way.call)
        under_way.call = _numbers_in(shared.fileno())
        undo.callback(signal.signal, _SIGNAL, signal.signal(_SIGNAL, _interrupt))
        arguments = shared.fileno(), min(seconds, _LONGEST_SECONDS), _GRACE_SECONDS, under_way.cause
        command = [sys.executable, "-I", "-S", __file__, *map(str, arguments)]
        # It inherits the mask, and so leaves a stop of the whole run to this process.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            watcher = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[shared.fileno()])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        undo.enter_context(watcher)
        undo.callback(watcher.kill)
        yield


def _numbers_in(descriptor: int) -> Any:
    return memoryview(mmap.mmap(descriptor, _BYTES)).cast("d")


def _interrupt(*_: object) -> None:
    call, meant = under_way.call
    if call == meant > 0:
        under_way.call[0] = -call
        raise under_way.error()


def _watch(descriptor: int, seconds: float, grace_seconds: float, cause: str) -> None:
    """The watcher's loop, which runs until the parent has gone."""
    parent = os.getppid()
    numbers = _numbers_in(descriptor)
    pause = seconds / _LOOKS
    looks = 0
    while not select.select([sys.stdin], [], [], pause)[0] and os.getppid() == parent:
        call = abs(numbers[0])
        looks = looks + 1 if call and call == numbers[1] else 0
        numbers[1] = call
        if looks == _LOOKS:
            os.kill(parent, _SIGNAL)
        elif looks * pause > seconds + grace_seconds:
            print(f"killing a process whose inline call does not return: {cause}", file=sys.stderr)
            os.kill(parent, signal.SIGKILL)
            return


if __name__ == "__main__":
    _watch(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]), sys.argv[4])
