"""Letting one model have torch to itself, while it compiles or captures a graph.

Both change state that the whole process shares. Compiling patches `nn.Module`, makes other compiled
functions raise, and winds the random generators back when it ends. Only one capture may be under
way at a time. So every batch is launched through `GATE.shared`, and those two run inside
`GATE.alone()`.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_PATIENCE_SECONDS = 2.0


class Declined(Exception):
    """This batch cannot take the quick path, for the given cause. A slower path still works."""


class TryLater(Declined):
    """A refusal whose cause is not in the model, and may pass."""


class Gate:
    """A readers-writer lock whose writer gives up, so that a hung model blocks no other model."""

    def __init__(self, patience: float = _PATIENCE_SECONDS) -> None:
        self._patience = patience
        self._changed = threading.Condition()
        self._entered: dict[int, float] = {}
        """When each thread that is inside `shared` went in."""
        self._owner: int | None = None
        """The thread that is running alone, or is waiting to."""

    def shared(self, function: Callable[..., T], *args: Any) -> T:
        """Call the function. Other threads may be inside `shared` at the same time."""
        thread = threading.get_ident()
        if thread == self._owner or thread in self._entered:  # One model runs another.
            return function(*args)
        # Every batch comes here, so it takes no lock unless there is an owner. It says that it is
        # inside before it looks, and an owner does the reverse, so one always sees the other.
        self._entered[thread] = time.monotonic()
        try:
            if self._owner is not None:
                with self._changed:
                    self._step_out(thread)
                    self._entered[thread] = time.monotonic()
            return function(*args)
        finally:
            self._entered.pop(thread, None)
            if self._owner is not None:
                with self._changed:
                    self._changed.notify_all()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Run alone, from inside `shared`.

        Raises `TryLater` if another thread stays inside too long.
        """
        thread = threading.get_ident()
        if thread == self._owner:
            yield
            return
        try:
            with self._changed:
                self._step_out(thread)
                self._owner = thread
                self._wait_for_the_others()
            yield
        finally:
            with self._changed:
                self._entered[thread] = time.monotonic()
                if self._owner == thread:
                    self._owner = None
                self._changed.notify_all()

    def _step_out(self, thread: int) -> None:
        """Leave `shared`, and wait until there is no owner."""
        del self._entered[thread]
        self._changed.notify_all()
        while self._owner is not None:
            self._changed.wait()

    def _wait_for_the_others(self) -> None:
        while entered := list(self._entered.values()):
            left = min(entered) + self._patience - time.monotonic()
            if left <= 0:
                raise TryLater("another model's batch was in the way")
            self._changed.wait(left)


GATE = Gate()
