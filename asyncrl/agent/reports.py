"""What workers and the learner tell their run's coordinator, and what it answers.

They travel as the arguments and results of the functions in `names`. The named tuples travel by
position.
"""

from typing import NamedTuple

import msgspec

Totals = dict[str, tuple[float, int] | str]
"""By a metric's name: the sum and the count of its numbers, or its last text."""
Gauges = dict[str, int | float | str]


class WorkerSeconds(msgspec.Struct, frozen=True, kw_only=True):
    """Where a worker's time went."""

    wall: float = 0.0
    cpu: float = 0.0
    env: float = 0.0
    """The sum of `blocked` and `awaited`."""
    loop: float = 0.0
    """Its loop computed, or waited for a core."""
    tasks: float = 0.0
    """Its loop was inside a task, computing or blocked."""
    threads: float = 0.0
    """Its other threads computed. It is over `wall` if they use several cores."""
    blocked: float = 0.0
    """Its loop was inside an environment, or handing a step to one."""
    awaited: float = 0.0
    """Its mean actor awaited an environment, and then its turn on the loop."""
    model: float = 0.0
    """The busiest model of its local replica ran."""
    inline: float = 0.0
    """Its loop ran the inline models of its local replica."""

    def __add__(self, other: "WorkerSeconds") -> "WorkerSeconds":
        names = self.__struct_fields__
        return WorkerSeconds(**{name: getattr(self, name) + getattr(other, name) for name in names})

    def __sub__(self, other: "WorkerSeconds") -> "WorkerSeconds":
        return self + other.scaled(-1)

    def scaled(self, factor: float) -> "WorkerSeconds":
        names = self.__struct_fields__
        return WorkerSeconds(**{name: factor * getattr(self, name) for name in names})


class WorkerReport(msgspec.Struct, frozen=True, kw_only=True):
    """What a worker's actors have done since its last one."""

    steps: int
    returns: list[float]
    env_errors: int
    metrics: Totals
    role: str = "play"
    stuck_actors: str = ""
    """Where actors have been waiting for too long, if any have."""
    stuck_evaluation: str = ""


class WorkerOrder(NamedTuple):
    pause: bool
    report_seconds: float
    """The least time until its next report."""


class LearnerReport(NamedTuple):
    token: int
    """What it was given when it joined."""
    updates: int
    metrics: Totals
    gauges: Gauges
    commit_seconds: float
    """How long its last commit took."""


class LearnerOrder(msgspec.Struct, frozen=True, kw_only=True):
    env_steps: int
    episodes: int
    updates: int
    commit: bool
    """The coordinator asks for a commit."""
