"""A run's config, with a class for each table. docs/config.md describes the keys."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from asyncrl.checkpoints.folder import KEPT
from asyncrl.protocol.limits import Limits

Count = Annotated[int, Meta(ge=0)]
Size = Annotated[int, Meta(ge=1)]
Share = Annotated[float, Meta(ge=0, le=1e6)]
Seconds = Annotated[float, Meta(gt=0)]


@dataclass
class EnvTable:
    id: str | None = None
    factory: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)
    mode: Literal["inline", "thread", "process"] = "inline"
    timeout: Seconds = 60.0
    start_timeout: Seconds | None = None
    close_timeout: Seconds = 20.0
    vector: Size | None = None
    channel_axis: Literal["auto", "first", "last", "shorter"] = "auto"
    pad_images: bool = True
    scale_wide_actions: bool = True
    metrics: list[str] = field(default_factory=list)
    late_reward_steps: Count | None = None

    def start_seconds(self, failures: int) -> float:
        """The limit on making an environment.

        The default grows with each failure, in case it is slow.
        """
        return self.start_timeout or 10 * max(self.timeout, 1.0) * 2.0**failures


@dataclass
class ServerTable:
    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "float32"
    graphs: bool = False
    compile: bool = False
    threads: Size | None = None
    session_timeout: Seconds = 30.0
    stall_seconds: Seconds = 30.0


@dataclass
class LearnerTable:
    device: str = "auto"
    processes: Size = 1
    devices: list[str] = field(default_factory=list)
    own_cores: bool = False
    threads: Size | None = None


@dataclass
class RolloutTable:
    workers: Count = 1
    concurrency: Size = 64
    inference: Literal["server", "local"] = "server"
    devices: list[str] = field(default_factory=list)
    roles: dict[str, Count] = field(default_factory=dict)


@dataclass
class EvalTable:
    every_steps: Size | None = None
    episodes: Size = 16
    pause: bool = False
    timeout: Seconds = 600.0
    env_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class StopTable:
    env_steps: Size | None = None
    mean_return: float | None = None
    eval_return: float | None = None
    seconds: Seconds | None = None


@dataclass
class CheckpointTable:
    every_seconds: Seconds = 60.0
    keep: Size = KEPT


@dataclass
class RayTable:
    cpus: Share = 1.0
    server_gpus: Share | None = None
    learner_gpus: Share | None = None
    worker_gpus: Share = 0.0
    replicas: Count = 0
    shared_folder: bool = False
    wait_seconds: Seconds | None = None


@dataclass
class Config:
    """The file's tables as attributes. `settings` is an instance of the agent's `Settings`."""

    agent: str = "ppo"
    seed: Count = 0
    import_paths: list[str] = field(default_factory=list)
    env: EnvTable = field(default_factory=EnvTable)
    server: ServerTable = field(default_factory=ServerTable)
    learner: LearnerTable = field(default_factory=LearnerTable)
    rollout: RolloutTable = field(default_factory=RolloutTable)
    eval: EvalTable = field(default_factory=EvalTable)
    stop: StopTable = field(default_factory=StopTable)
    checkpoint: CheckpointTable = field(default_factory=CheckpointTable)
    ray: RayTable = field(default_factory=RayTable)
    limits: Limits = field(default_factory=Limits)
    settings: Any = None
    run_dir: Path | None = None
    """The run's folder, in the processes that were started with it. It is not a key of the file."""

    def for_evaluation(self) -> "Config":
        """A copy whose environment is the one that evaluations play."""
        config = copy.copy(self)
        config.env = replace(self.env, vector=None, kwargs=self.env.kwargs | self.eval.env_kwargs)
        return config

    # These import late: a worker needs no torch, and an agent with its own game no Gymnasium.

    def make_env(self) -> Any:
        """A new environment as Gymnasium or the factory makes it, for reading the spaces."""
        from asyncrl.rollout.making import make_env

        return make_env(self.env.id, self.env.factory, self.env.kwargs)

    def make_actor_env(self) -> Any:
        """What an actor plays: `make_env()`, or a vector of them if `env.vector` is set."""
        if not self.env.vector:
            return self.make_env()
        from asyncrl.rollout.making import make_vector

        return make_vector(self.env.id, self.env.kwargs, self.env.vector, self.make_env)

    def served(self, module: Any, methods: Iterable[str] = ()) -> Any:
        """A `TorchModel` of the module, with the options of `[server]`."""
        from asyncrl.models.torch.model import TorchModel

        table = self.server
        return TorchModel(
            module,
            device=table.device,
            precision=table.precision,
            methods=methods,
            graphs=table.graphs,
            compile=table.compile,
        )

    def spaces(self) -> tuple[Any, Any]:
        """The observation space and the action space, from an environment that is closed again."""
        from asyncrl.rollout.survey import spaces_in

        return spaces_in(self)
