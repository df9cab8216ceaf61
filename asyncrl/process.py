"""Setting up a process that is asyncrl's own: its memory, seeds, warnings and tie to its parent."""

import contextlib
import ctypes
import gc
import linecache
import os
import platform
import random
import resource
import signal
import sys
import warnings
from typing import Any, NoReturn

import numpy as np

from asyncrl.concurrency.threads import start_thread
from asyncrl.errors import NO_PROMPT
from asyncrl.log import log

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_KEPT_BYTES = 1 << 30
_LARGEST_FROM_THE_HEAP = 32 << 20  # the most that glibc allows
_DESCRIPTORS = 65_536


def tune_process() -> None:
    collect_rarely()
    _keep_freed_memory()
    _allow_many_descriptors()


def collect_rarely() -> None:
    """Collect garbage rarely.

    Importing torch and making many futures trigger needless collections.
    """
    gc.set_threshold(20_000, 20, 20)


def _keep_freed_memory() -> None:
    """Turn glibc's trimming off.

    It gives a batch's memory back to the kernel after each pass, and the next pass then takes a
    page fault for every 4 kB of it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_THE_HEAP)


def _allow_many_descriptors() -> None:
    """Each environment's process takes three, and a shell's usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError):  # macOS allows fewer than its hard limit says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def leave_the_terminal_to_the_parent() -> None:
    """Leave Ctrl-C and a debugger's prompt to the parent."""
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


def explain_unawaited_calls() -> None:
    """Add the line and the fix to Python's warning of a coroutine that was never awaited.

    Python names only the coroutine, which for a handle's call is a private one of asyncrl's.
    """
    show = warnings.showwarning

    def explain(
        message: Warning | str, category: type[Warning], filename: str, lineno: int, *rest: Any
    ) -> None:
        if category is RuntimeWarning and "' was never awaited" in str(message):
            log.warning(
                "a call was never awaited, so it did nothing; put `await` before it",
                coroutine=str(message).split("'")[1],
                near=f"{filename}:{lineno}",
                code=linecache.getline(filename, lineno).strip(),
            )
        else:
            show(message, category, filename, lineno, *rest)

    warnings.showwarning = explain  # type: ignore[assignment]


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    seed_torch(seed)


def seed_torch(seed: int) -> None:
    """Seed torch, if it has been imported."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
