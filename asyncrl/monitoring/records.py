"""What a run shows of itself: its figures, its summary, and its status while it goes on."""

from typing import Literal, TypeAlias

import msgspec

from asyncrl.protocol.stats import JobsStats, QueueStats, ReplayStats, ServerStats
from asyncrl.reports import WorkerSeconds

Line: TypeAlias = dict[str, int | float | str | None]
"""A line of the metrics: the `Figures`, then the agent's own and an evaluation's, by name."""


class Figures(msgspec.Struct, frozen=True):
    env_steps: int
    episodes: int
    seconds: float
    steps_per_second: float
    mean_return: float | None
    """The mean return of the last 100 training episodes."""
    updates: int
    env_errors: int
    version: int


class Summary(Figures, frozen=True):
    stopped_by: str
    eval_mean_return: float | None = None
    """That of the last evaluation."""
    best_eval_mean_return: float | None = None


class Load(msgspec.Struct, frozen=True, kw_only=True):
    """Where the run's time has gone. These are totals, so a share takes two readings."""

    roles: dict[str, WorkerSeconds] = {}
    """The workers' seconds, summed for each role."""
    server_tasks: float = 0.0
    """Seconds that the server's loop was inside a task."""
    learner_samples: int = 0
    learner_busy: int = 0
    """How many samples found the learner not waiting for the server."""

    def totals(self) -> dict[str, float]:
        workers = msgspec.structs.asdict(sum(self.roles.values(), WorkerSeconds()))
        return {f"worker_{name}": seconds for name, seconds in workers.items()} | {
            "server_tasks": self.server_tasks,
            "learner_samples": self.learner_samples,
            "learner_busy": self.learner_busy,
        }


LearnerState: TypeAlias = Literal["none", "absent", "running", "finished"]
"""It is "none" if the agent has no `learn`."""


class Stall(msgspec.Struct, frozen=True):
    """Something that has stood still for longer than `server.stall_seconds`."""

    text: str
    is_stuck: bool
    """Whether the server or its run cannot go on while this lasts."""


class RunStatus(msgspec.Struct, frozen=True, kw_only=True):
    progress: Figures
    """The run's figures, with the rate of the last second."""
    workers: int
    load: Load
    totals: dict[str, float]
    """`load.totals()`, which Prometheus reads."""
    lag: float | None
    """The agent's metric `lag`, if it reports one."""
    learner: LearnerState
    env_mode: str
    stalls: list[Stall] = []


class Reading(ServerStats, frozen=True, kw_only=True):
    """A server's totals at one moment."""

    run: RunStatus | None


class KeyRates(msgspec.Struct, frozen=True, kw_only=True):
    version: int
    calls_per_second: float
    mean_batch: float
    max_batch: int
    queue_wait_ms: float
    forward_ms: float
    busy: float
    """The share of the time in forward passes."""
    batches_per_second: float = 0.0
    latency_ms: float = 0.0
    """A call's time on the server: its wait, and then its batch's pass."""
    device: str = ""
    pasts: int = 0
    past_bytes: int = 0
    max_past_bytes: int = 0
    """0 for a key without a `History`."""


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """What `asyncrl status` shows. The run's fields are None for a server that has no run."""

    address: str
    clients: int
    queues: dict[str, QueueStats]
    replays: dict[str, ReplayStats]
    jobs: dict[str, JobsStats]
    keys: dict[str, KeyRates]
    workers: int | None
    progress: Figures | None
    lag: float | None
    learner: LearnerState | None
    busy: dict[str, float]
    """The share of the time that each part is busy."""
    stalls: list[str]
    bottleneck: str
    """What holds the run back. If a stall has left the run stuck, it is that stall."""
