"""Write one episode as plain async code; run thousands at once on batched models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncrl import search as search
    from asyncrl.adapters.checkpoint_files import Checkpoint as Checkpoint
    from asyncrl.adapters.checkpoint_folder import load_checkpoint as load_checkpoint
    from asyncrl.adapters.tensors import to_torch as to_torch
    from asyncrl.adapters.torch_model.model import TorchModel as TorchModel
    from asyncrl.client.blocking import connect_blocking as connect_blocking
    from asyncrl.client.client import Client as Client
    from asyncrl.client.client import connect as connect
    from asyncrl.client.model import ModelHandle as ModelHandle
    from asyncrl.core.model import Model as Model
    from asyncrl.core.replay.buffer import Replay as Replay
    from asyncrl.core.replay.buffer import Sample as Sample
    from asyncrl.protocol.errors import CheckpointError as CheckpointError
    from asyncrl.protocol.errors import ConfigError as ConfigError
    from asyncrl.protocol.errors import DeviceError as DeviceError
    from asyncrl.protocol.errors import Disconnected as Disconnected
    from asyncrl.protocol.errors import Error as Error
    from asyncrl.protocol.errors import RemoteError as RemoteError
    from asyncrl.protocol.errors import RequestError as RequestError
    from asyncrl.protocol.errors import RunError as RunError
    from asyncrl.protocol.errors import SessionLost as SessionLost
    from asyncrl.protocol.limits import Limits as Limits
    from asyncrl.rollout.actor import Actor as Actor
    from asyncrl.rollout.arena import Verdict as Verdict
    from asyncrl.rollout.arena import arena as arena
    from asyncrl.rollout.arena import work_arena as work_arena
    from asyncrl.rollout.config import Config as Config
    from asyncrl.rollout.environment import EnvironmentFailed as EnvironmentFailed
    from asyncrl.rollout.episodes import Episode as Episode
    from asyncrl.rollout.episodes import mean_metrics as mean_metrics
    from asyncrl.rollout.episodes import run_episodes as run_episodes
    from asyncrl.rollout.episodes import work_episodes as work_episodes
    from asyncrl.rollout.learner import Learner as Learner
    from asyncrl.run.launch import train as train
    from asyncrl.run.loading import load_config as load_config
    from asyncrl.server.server import Server as Server

# Each name is imported on first use, so that a worker never pays for torch.
_EXPORTS = {
    "adapters.checkpoint_files": ["Checkpoint"],
    "adapters.checkpoint_folder": ["load_checkpoint"],
    "adapters.tensors": ["to_torch"],
    "adapters.torch_model.model": ["TorchModel"],
    "client.blocking": ["connect_blocking"],
    "client.client": ["Client", "connect"],
    "client.model": ["ModelHandle"],
    "core.model": ["Model"],
    "protocol.errors": [
        "CheckpointError",
        "ConfigError",
        "DeviceError",
        "Disconnected",
        "Error",
        "RemoteError",
        "RequestError",
        "RunError",
        "SessionLost",
    ],
    "protocol.limits": ["Limits"],
    "rollout.actor": ["Actor"],
    "core.replay.buffer": ["Replay", "Sample"],
    "rollout.arena": ["Verdict", "arena", "work_arena"],
    "rollout.episodes": ["Episode", "mean_metrics", "run_episodes", "work_episodes"],
    "rollout.config": ["Config"],
    "rollout.environment": ["EnvironmentFailed"],
    "rollout.learner": ["Learner"],
    "run.launch": ["train"],
    "run.loading": ["load_config"],
    "server.server": ["Server"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name == "search":
            return import_module("asyncrl.search")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"asyncrl.{_MODULE_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
