"""Which task a worker gets, and when a task is given up.

A *lease* is one attempt at a task by one worker. The attempt fails if the worker is lost or takes
too long. The task then waits again, ahead of new tasks, until it has used all its attempts.

A task that kills its worker also fails that worker's other tasks, and nothing shows which was the
cause. So each of them becomes a *suspect*. A suspect's last attempt is isolated: it shares its
worker with no other suspect, and with no task that is leased later. So harmless tasks are not given
up together with the one that kills.
"""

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
    """Whether a worker has died while it had this task."""
    leases: "set[Lease[T]]" = field(default_factory=set)

    @property
    def needs_isolation(self) -> bool:
        return self.suspect and self.failures == self.attempts - 1


@dataclass(eq=False)
class Lease(Generic[T]):
    task: Task[T]
    worker: Hashable
    overdue: bool = False
    """Whether the attempt has been counted as failed. Its result still counts if it comes first."""


class TaskPool(Generic[T]):
    """The tasks of one name, both those that wait and those that are leased."""

    def __init__(self) -> None:
        self.tasks: set[Task[T]] = set()
        self._new: OrderedDict[Task[T], None] = OrderedDict()
        self._retries: OrderedDict[Task[T], None] = OrderedDict()
        self._suspect_leases: dict[Hashable, set[Lease[T]]] = {}
        """The leases of suspects, by worker."""

    def waiting(self) -> int:
        return len(self._new) + len(self._retries)

    def add(self, task: Task[T]) -> None:
        self.tasks.add(task)
        self._new[task] = None

    def lease(self, worker: Hashable) -> Lease[T] | None:
        suspects = self._suspect_leases.get(worker, ())
        if any(lease.task.needs_isolation for lease in suspects):
            return None
        retries = (task for task in self._retries if not (task.needs_isolation and suspects))
        task = next(retries, None) or next(iter(self._new), None)
        if task is None:
            return None
        self._unqueue(task)
        lease = Lease(task, worker)
        task.leases.add(lease)
        if task.suspect:
            self._suspect_leases.setdefault(worker, set()).add(lease)
        return lease

    def expire(self, lease: Lease[T]) -> bool:
        """Count the attempt as failed. False if it was the task's last."""
        self._forget_suspect(lease)
        lease.overdue = True
        lease.task.failures += 1
        self._retries[lease.task] = None
        return lease.task.failures < lease.task.attempts

    def end(self, lease: Lease[T], worker_lost: bool) -> bool:
        """End a lease without a result. False if that was the task's last attempt."""
        self._forget_suspect(lease)
        lease.task.leases.discard(lease)
        if lease.overdue or lease.task not in self.tasks:
            return True
        if worker_lost:
            lease.task.suspect = True
            return self.expire(lease)
        self._retries[lease.task] = None
        return True

    def remove(self, task: Task[T]) -> None:
        self.tasks.discard(task)
        self._unqueue(task)
        for lease in task.leases:
            self._forget_suspect(lease)
        task.leases.clear()

    def _unqueue(self, task: Task[T]) -> None:
        self._new.pop(task, None)
        self._retries.pop(task, None)

    def _forget_suspect(self, lease: Lease[T]) -> None:
        if held := self._suspect_leases.get(lease.worker):
            held.discard(lease)
            if not held:
                del self._suspect_leases[lease.worker]
