"""Telling an object that it is now a copy, in a child process that `fork` has made.

The child has none of the parent's threads, but shares its sockets and its shared memory.
"""

import os
import weakref
from typing import Protocol


class Forkable(Protocol):
    def on_fork(self) -> None:
        """Called in the child. It must not touch anything that the parent shares."""


_watching: weakref.WeakSet[Forkable] = weakref.WeakSet()


def watch_for_forks(watcher: Forkable) -> None:
    _watching.add(watcher)


def inherited(what: str) -> str:
    return (
        f"this {what} belongs to the process that forked this one; "
        f"open a new {what} in each child, such as in a pool's initializer"
    )


def _tell_all() -> None:
    for watcher in list(_watching):
        watcher.on_fork()


os.register_at_fork(after_in_child=_tell_all)
