"""Tying a child process to its parent, which holds the other end of its standard input."""

import os
import signal
import sys
from typing import NoReturn

from asyncrl.concurrency.threads import start_thread
from asyncrl.errors import NO_PROMPT


def leave_the_terminal_to_the_parent() -> None:
    """Ctrl-C and a debugger's prompt are the parent's."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    if not os.environ.get("PYTHONBREAKPOINT"):  # It may name a remote debugger, or none.
        sys.breakpointhook = _refuse_breakpoint


def exit_with_parent() -> None:
    """Exit as soon as the parent is gone, however it went."""
    leave_the_terminal_to_the_parent()
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def watch() -> None:
        while os.read(lifeline, 1024):
            pass
        os._exit(1)

    start_thread("lifeline", watch)


def _refuse_breakpoint(*_args: object, **_kwargs: object) -> NoReturn:
    raise RuntimeError(f"breakpoint(): {NO_PROMPT}")
