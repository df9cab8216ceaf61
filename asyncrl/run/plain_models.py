"""`asyncrl serve --model`: the user's models by themselves, with no config, learner or folder."""

import contextlib
import dataclasses
import os
import re
import sys
import traceback
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncrl.config.agents import import_file
from asyncrl.config.objects import import_module
from asyncrl.config.schema import ServerTable
from asyncrl.config.tables import suggest
from asyncrl.errors import ConfigError, Error, RequestError, RunError
from asyncrl.learner.kept import is_module
from asyncrl.models.model import Model, refuse_divergence, with_extra_state
from asyncrl.rollout.failures import cause_of
from asyncrl.run.cores import usable_cores
from asyncrl.run.given_weights import whole_weights
from asyncrl.run.roles.agent_servers import monitored
from asyncrl.run.roles.records import Listening
from asyncrl.server.server import Server


@dataclasses.dataclass
class Models:
    """The command's flags."""

    names: Sequence[str]
    """Each is KEY=module:function."""
    weights: Sequence[str]
    """Each is [KEY=]FILE."""
    max_batch: int | None
    device: str | None
    follow: str | None


@contextlib.asynccontextmanager
async def serving_models(flags: Models, listening: Listening) -> AsyncIterator[Server]:
    server = Server(
        listening.address,
        broadcast=listening.broadcast,
        insecure=listening.insecure,
        follow=flags.follow,
    )
    # The other cores are for the server's loop and the callers. The user's code may change it.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // 2)))
    made = {key: _made_by(name) for key, name in _names_by_key(flags.names).items()}
    if flags.device and not any(map(is_module, made.values())):
        raise ConfigError(
            "--device is for torch modules; give a TorchModel its device where you make it"
        )
    models = {key: _served(model, flags.device) for key, model in made.items()}
    for key, path in _files_by_key(flags.weights, models).items():
        _load(models[key], key, path)
    batching: dict[str, Any] = {"max_batch": flags.max_batch} if flags.max_batch else {}
    for key, model in models.items():
        server.bind(key, model, **batching)
    async with server, monitored(server, listening.metrics, ServerTable.stall_seconds):
        yield server


def _names_by_key(flags: Sequence[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for flag in flags:
        key, _, name = flag.partition("=")
        module, _, function = name.rpartition(":")
        if not (key and module and function):
            raise ConfigError(
                f"--model takes KEY=module:function, such as policy=models:make, not {flag!r}"
            )
        if key in names:
            raise ConfigError(f"--model names the key {key!r} twice")
        names[key] = name
    return names


def _made_by(name: str) -> Any:
    """What the function returns. The module is found from the current folder, or is a file."""
    module, _, attribute = name.rpartition(":")
    try:
        imported = _imported(module)
        if not hasattr(imported, attribute):
            public = [one for one in vars(imported) if not one.startswith("_")]
            raise ConfigError(
                f"--model: {module} has no {attribute!r}; {suggest(attribute, public)}"
            )
        found = getattr(imported, attribute)
        is_made = not isinstance(found, type) and (is_module(found) or isinstance(found, Model))
        made = found if is_made else found()
    except Error:
        raise
    except (Exception, SystemExit) as error:
        raise RunError(f"--model: {name} raised {_described(error, module)}") from None
    if not (callable(made) or isinstance(made, Model)):
        raise ConfigError(
            f"--model: {name} returned {made!r:.60}, and not a torch module, a Model or a function"
        )
    return made


def _imported(module: str) -> Any:
    if not (module.endswith(".py") or "/" in module):
        sys.path.insert(0, os.getcwd())
        return import_module(module, "--model", "install it, or run this in its folder")
    path = Path(module.removesuffix(".py") + ".py").expanduser().absolute()
    if not path.is_file():
        raise ConfigError(f"--model: there is no file {path}")
    sys.path.insert(0, str(path.parent))
    return import_file(path)


def _described(error: BaseException, module: str) -> str:
    """The error in one line, with the last line of the user's module that led to it."""
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error}"
    stem = re.split(r"[./]", module.removesuffix(".py"))[-1]
    frames = traceback.extract_tb(error.__traceback__)
    if frames[-1].filename == __file__:
        return f"{cause_of(error)}; name a function that takes no argument, and returns the model"
    frame = next(
        (one for one in reversed(frames) if stem in Path(one.filename).with_suffix("").parts),
        frames[-1],
    )
    return f"{cause_of(error)} ({frame.filename}:{frame.lineno})"


def _served(made: Any, device: str | None) -> Any:
    if not is_module(made):
        return made
    from asyncrl.models.torch.model import TorchModel  # Other models need no torch.

    return TorchModel(made, device=device or "auto")


def _files_by_key(flags: Sequence[str], models: Mapping[str, Any]) -> dict[str, Path]:
    """A file without a key is for all the keys that have weights, and no file of their own."""
    with_weights = [key for key, model in models.items() if isinstance(model, Model)]
    files: dict[str | None, Path] = {}
    for flag in flags:
        key, has_key, rest = flag.partition("=")
        is_file = not has_key or (key not in models and Path(flag).expanduser().exists())
        if not (with_weights if is_file else key in with_weights):
            those = ", ".join(with_weights) or "none"
            raise ConfigError(
                f"--weights {flag} is neither KEY=FILE nor a file for a key; "
                f"the keys that have weights are: {those}"
            )
        if (None if is_file else key) in files:
            raise ConfigError(f"--weights {flag} is the second file for its key; write KEY=FILE")
        files[None if is_file else key] = Path(flag if is_file else rest).expanduser()
    return {key: path for key in with_weights if (path := files.get(key, files.get(None)))}


def _load(model: Model, key: str, path: Path) -> None:
    own = model.weights()
    weights = whole_weights(own, key, path)
    try:
        refuse_divergence(weights, own)
        model.load(with_extra_state(own, weights))
    except RequestError as error:
        raise ConfigError(f"cannot load {path} into {key!r}: {error}") from None
