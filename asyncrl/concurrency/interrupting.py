"""A time limit for calls that hold the main thread, where no timer of a loop can ring.

A thread looks at the call that is under way. Once that has lasted too long, a signal raises
`TimeoutError` inside it. Native code may ignore the signal, or keep the interpreter's lock. Then
only the end of the process helps, which `faulthandler` brings about without that lock.
"""

import contextlib
import faulthandler
import signal
import threading
from collections.abc import Iterator

from asyncrl.concurrency.threads import start_thread

_SIGNAL = signal.SIGVTALRM  # Simulators use SIGALRM for limits of their own.
_LOOKS = 10  # in each limit. Counting looks leaves out a time when the process was stopped.
_LONGEST_SECONDS = 1e6
_GRACE_SECONDS = 10.0
_STDERR = 2


class _Mark:
    call: object = None


under_way = _Mark()
"""A caller sets `call` to a new object before each call that has the limit, and to None after."""


@contextlib.contextmanager
def interrupting(seconds: float, setting: str, or_exit: bool) -> Iterator[None]:
    """`setting` is the name of what gives the seconds, for the error."""
    if threading.current_thread() is not threading.main_thread():  # Only it handles signals.
        yield
        return
    seconds = min(seconds, _LONGEST_SECONDS)
    ended = threading.Event()
    seen: object = None

    def interrupt(*_: object) -> None:
        if seen is not None and under_way.call is seen:
            raise TimeoutError(f"it took over {setting}, {seconds:g} s")

    def watch() -> None:
        nonlocal seen
        looks = 0
        while True:
            if or_exit and not looks:
                faulthandler.dump_traceback_later(
                    2 * seconds + _GRACE_SECONDS, False, _STDERR, True
                )
            if ended.wait(seconds / _LOOKS):
                return
            call = under_way.call
            looks = looks + 1 if call is not None and call is seen else 0
            seen = call
            if looks == _LOOKS:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    before = signal.signal(_SIGNAL, interrupt)
    watcher = start_thread("interrupter", watch)
    try:
        yield
    finally:
        ended.set()
        watcher.join()
        signal.signal(_SIGNAL, before)
        if or_exit:
            faulthandler.cancel_dump_traceback_later()
