"""Which task a worker gets, and when a task is given up."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class Task(Generic[T]):
    payload: T
    attempts: int
    failures: int = 0
    suspect: bool = False
    """A worker died while holding it."""
    leases: "set[Lease[T]]" = field(default_factory=set)

    @property
    def on_trial(self) -> bool:
        return self.suspect and self.failures == self.attempts - 1


@dataclass(eq=False)
class Lease(Generic[T]):
    task: Task[T]
    worker: Hashable
    overdue: bool = False
    """Its attempt has been counted as failed. Its result still counts if it is the first."""


class Board(Generic[T]):
    """The tasks of one name.

    A task that kills a worker takes that worker's other tasks with it. So that they are not
    given up with it, a suspect's last attempt shares its worker with no other suspect, and with
    no task that was leased later.
    """

    def __init__(self) -> None:
        self.tasks: set[Task[T]] = set()
        self._fresh: OrderedDict[Task[T], None] = OrderedDict()
        self._again: OrderedDict[Task[T], None] = OrderedDict()
        self._suspects: dict[Hashable, set[Lease[T]]] = {}

    def waiting(self) -> int:
        return len(self._fresh) + len(self._again)

    def add(self, task: Task[T]) -> None:
        self.tasks.add(task)
        self._fresh[task] = None

    def lease(self, worker: Hashable) -> Lease[T] | None:
        suspects = self._suspects.get(worker, ())
        if any(lease.task.on_trial for lease in suspects):
            return None
        again = (task for task in self._again if not (task.on_trial and suspects))
        task = next(itertools.chain(again, self._fresh), None)
        if task is None:
            return None
        self._unqueue(task)
        task.leases.add(lease := Lease(task, worker))
        if task.suspect:
            self._suspects.setdefault(worker, set()).add(lease)
        return lease

    def expire(self, lease: Lease[T]) -> bool:
        """Count the attempt as failed. False if it was the task's last."""
        self._acquit(lease)
        lease.overdue = True
        lease.task.failures += 1
        self._again[lease.task] = None
        return lease.task.failures < lease.task.attempts

    def end(self, lease: Lease[T], worker_lost: bool) -> bool:
        """End a lease without a result. False if that was the task's last attempt."""
        self._acquit(lease)
        lease.task.leases.discard(lease)
        if lease.overdue or lease.task not in self.tasks:
            return True
        if worker_lost:
            lease.task.suspect = True
            return self.expire(lease)
        self._again[lease.task] = None
        return True

    def remove(self, task: Task[T]) -> None:
        self.tasks.discard(task)
        self._unqueue(task)
        for lease in task.leases:
            self._acquit(lease)
        task.leases.clear()

    def _unqueue(self, task: Task[T]) -> None:
        self._fresh.pop(task, None)
        self._again.pop(task, None)

    def _acquit(self, lease: Lease[T]) -> None:
        if held := self._suspects.get(lease.worker):
            held.discard(lease)
            if not held:
                del self._suspects[lease.worker]
