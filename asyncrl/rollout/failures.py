"""What to say when an environment fails, and how often to try again."""

import functools
import traceback

from asyncrl.log import log

TRIES = 5
"""An environment that fails this often in a row is given up."""

_OWN_LOOP = (
    'it runs an event loop of its own, so set env.mode = "thread" or "process" (with --serial, '
    '"process"), or make its reset and step async'
)
_MAIN_THREAD = 'it needs the main thread, so set env.mode = "process"'
_AWAITED = 'its reset or step is async, so set env.mode = "inline", and no env.vector'
_FIXES = {
    "cannot be called from a running event loop": _OWN_LOOP,
    "event loop is already running": _OWN_LOOP,
    "while another loop is running": _OWN_LOOP,
    "inside the asyncio loop": _OWN_LOOP,
    "Already running asyncio in this thread": _OWN_LOOP,
    "no current event loop in thread": _MAIN_THREAD,
    "only works in main thread": _MAIN_THREAD,
    "non-iterable coroutine": _AWAITED,
    "cannot pickle 'coroutine'": _AWAITED,
}
"""Fixes, by words of the error as asyncio, Playwright, AnyIO and Python raise it."""


def cause_of(error: BaseException) -> str:
    """The error as one line, with the fix if there is a known one."""
    cause = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    fix = fix_for(error)
    return f"{cause}; {fix}" if fix else cause


def fix_for(error: BaseException) -> str | None:
    """The fix, if the error shows that the environment needs another `env.mode`."""
    return next((fix for words, fix in _FIXES.items() if words in str(error)), None)


def pause_after(failures: int) -> float:
    """The seconds to wait before another try, in which a port or a licence may come free."""
    return 0.1 * 2.0**failures


@functools.lru_cache(maxsize=64)
def warn_once(event: str, cause: str) -> None:
    """Log a warning once, for a fault that all of a process's environments share."""
    log.warning(event, cause=cause)
