"""Write one episode as plain async code; run thousands at once on batched models."""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from asyncrl.errors import torch_missing as _torch_missing

if TYPE_CHECKING:
    from asyncrl import search as search
    from asyncrl.agent.actor import Actor as Actor
    from asyncrl.agent.arena import Verdict as Verdict
    from asyncrl.agent.arena import arena as arena
    from asyncrl.agent.arena import work_arena as work_arena
    from asyncrl.agent.environment import EnvironmentFailed as EnvironmentFailed
    from asyncrl.agent.episodes import Episode as Episode
    from asyncrl.agent.episodes import mean_metrics as mean_metrics
    from asyncrl.agent.episodes import run_episodes as run_episodes
    from asyncrl.agent.episodes import work_episodes as work_episodes
    from asyncrl.agent.learner import Learner as Learner
    from asyncrl.checkpoints.folder import load_checkpoint as load_checkpoint
    from asyncrl.checkpoints.format import Checkpoint as Checkpoint
    from asyncrl.client.blocking import connect_blocking as connect_blocking
    from asyncrl.client.client import Client as Client
    from asyncrl.client.client import connect as connect
    from asyncrl.client.model import ModelHandle as ModelHandle
    from asyncrl.config.loading import load_config as load_config
    from asyncrl.config.schema import Config as Config
    from asyncrl.errors import CheckpointError as CheckpointError
    from asyncrl.errors import ConfigError as ConfigError
    from asyncrl.errors import DeviceError as DeviceError
    from asyncrl.errors import Disconnected as Disconnected
    from asyncrl.errors import Error as Error
    from asyncrl.errors import RemoteError as RemoteError
    from asyncrl.errors import RequestError as RequestError
    from asyncrl.errors import RunError as RunError
    from asyncrl.errors import SessionLost as SessionLost
    from asyncrl.errors import TorchMissing as TorchMissing
    from asyncrl.models.model import Model as Model
    from asyncrl.models.torch.model import TorchModel as TorchModel
    from asyncrl.models.torch.tensors import to_torch as to_torch
    from asyncrl.protocol.limits import Limits as Limits
    from asyncrl.replay.buffer import Replay as Replay
    from asyncrl.replay.buffer import Sample as Sample
    from asyncrl.run.launch.local import train as train
    from asyncrl.server.blocking import serve_blocking as serve_blocking
    from asyncrl.server.server import Server as Server

# Each name is imported on first use, so that a worker never pays for torch.
_EXPORTS = {
    "checkpoints.format": ["Checkpoint"],
    "checkpoints.folder": ["load_checkpoint"],
    "models.torch.tensors": ["to_torch"],
    "models.torch.model": ["TorchModel"],
    "client.blocking": ["connect_blocking"],
    "client.client": ["Client", "connect"],
    "client.model": ["ModelHandle"],
    "models.model": ["Model"],
    "errors": [
        "CheckpointError",
        "ConfigError",
        "DeviceError",
        "Disconnected",
        "Error",
        "RemoteError",
        "RequestError",
        "RunError",
        "SessionLost",
        "TorchMissing",
    ],
    "protocol.limits": ["Limits"],
    "agent.actor": ["Actor"],
    "replay.buffer": ["Replay", "Sample"],
    "agent.arena": ["Verdict", "arena", "work_arena"],
    "agent.episodes": ["Episode", "mean_metrics", "run_episodes", "work_episodes"],
    "config.schema": ["Config"],
    "agent.environment": ["EnvironmentFailed"],
    "agent.learner": ["Learner"],
    "run.launch.local": ["train"],
    "config.loading": ["load_config"],
    "server.blocking": ["serve_blocking"],
    "server.server": ["Server"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}


def _lacks_torch_for(name: str) -> bool:
    if not _MODULE_OF[name].startswith("models.torch."):
        return False
    return sys.modules.get("torch") is None and find_spec("torch") is None


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__all__":
            return __dir__()
        if name == "search":
            return import_module("asyncrl.search")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'asyncrl' has no attribute {name!r}")
        if _lacks_torch_for(name):
            raise _torch_missing(f"asyncrl.{name}")
        value = globals()[name] = getattr(import_module(f"asyncrl.{_MODULE_OF[name]}"), name)
        return value

    def __dir__() -> list[str]:
        # `from asyncrl import *` and `help(asyncrl)` fetch each of these, so none may fail.
        return sorted(name for name in _MODULE_OF if not _lacks_torch_for(name))
