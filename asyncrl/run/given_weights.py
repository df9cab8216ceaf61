"""Weights that a user names, for `--init-from`, `--weights` and `publish`: a run's, or a file."""

import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from asyncrl import names
from asyncrl.checkpoints.folder import BEST, load_checkpoint
from asyncrl.checkpoints.format import Checkpoint, read_weights
from asyncrl.client.client import Client
from asyncrl.errors import CheckpointError, ConfigError, RequestError
from asyncrl.log import log
from asyncrl.models.model import Weights, as_weights, is_extra_state, misfits, renamed_to_fit
from asyncrl.nests.nest import snapshot

Offers = dict[str, Weights]
"""Sets of weights, by the name of their key or kept module. A plain file's name is ""."""

_OBJECTION = "objection_to_part"
_WRAPPERS = ("state_dict", "model_state_dict", "model")


async def publish_file(client: Client, key: str, path: Path, best: bool) -> int:
    """Publish all of the key's weights, and return their version."""
    try:
        own, _ = await client.model(key).weights()
        return await client.model(key).publish(whole_weights(own, key, path, best))
    except RequestError as error:
        raise ConfigError(str(error)) from None


def whole_weights(own: Mapping[str, Any], key: str, path: Path, best: bool = False) -> Weights:
    """A file's weights. Of a run's, those of the key's name, or else the only ones that fit."""
    if best and not path.is_dir():
        raise ConfigError(f"--best is for a run, and {path} is no folder")
    offers = _read_checkpoint(path, best).weights if path.is_dir() else {"": _read_file(path)}
    fitting, problem = _fitting(own, offers, key)
    if len(fitting) > 1:
        raise ConfigError(
            f"{path} has no key {key!r}, and its keys {', '.join(fitting)} all fit; name the "
            ".safetensors file of one, in a folder under its checkpoints/"
        )
    if not fitting:
        raise ConfigError(f"the weights in {path} do not fit {key!r}: {problem}")
    return next(iter(fitting.values()))


async def publish_initial(client: Client, path: Path) -> None:
    """Publish to each key the weights of its name, or else the first that fit.

    Several that fit are not refused, since a run may add a key, such as one for past opponents.
    A file may be for a part of the network, which the agent may object to. All the
    weights also go into the store, where the learner's `keep` finds them.
    """
    offers = _offers_in(path)
    completed: Offers = {}
    problems, fitted = [], False
    for key in (await client.stats())["keys"]:
        try:
            own, _ = await client.model(key).weights()
        except RequestError:  # a function
            continue
        if not own:
            continue
        fitting, problem = _fitting(own, offers, key)
        if fitting:
            await client.model(key).publish(next(iter(fitting.values())))
            fitted = True
        elif "" in offers and (part := _as_part_of(own, renamed_to_fit(own, offers[""]))):
            _refuse_split_layers(own, part)
            await _refuse_if_the_agent_objects(client, key, part)
            completed[key] = own | part
            await client.model(key).publish(completed[key])
            left = ", ".join(_parts_without(own, part))
            log.info(
                "the first weights are for a part of the network", key=key, left_as_it_was=left
            )
            fitted = True
        else:
            problems.append(f"for {key!r}, {problem}")
            if key in offers:
                fitted = False
                break
    if not fitted:
        raise ConfigError(f"the weights in {path} do not fit: {'; '.join(problems) or 'no model'}")
    await client.store.set(names.INITIAL, offers | completed)


def _fitting(own: Mapping[str, Any], offers: Offers, key: str) -> tuple[Offers, str]:
    """The offers that fit, and why the first of the others does not.

    If an offer has the key's name, no other is tried.
    """
    fitting, problem = {}, ""
    for name in [key] if key in offers else offers:
        weights = renamed_to_fit(own, offers[name])
        if found := misfits(own, weights):
            problem = problem or found
        else:
            fitting[name] = weights
    return fitting, problem or "there are none"


def _as_part_of(own: Weights, offered: Weights) -> Weights | None:
    """The weights under the network's names, if all of them fit one place in it.

    Weights that lack only single numbers are no part. Such a number may be a marker, like
    `env_channel_axis`, and weights without it would read the same inputs in another way.
    """
    places = {f"{path}." for name in own for path in _paths_to(name)[:-1]}
    found = {}
    for place in ["", *sorted(places)]:
        inside = {name.removeprefix(place): own[name] for name in own if name.startswith(place)}
        weights = renamed_to_fit(inside, offered)
        if weights and not misfits({n: inside[n] for n in weights.keys() & inside}, weights):
            found[place] = {place + name: value for name, value in weights.items()}
    if len(found) > 1 and "" not in found:
        raise ConfigError(
            f"the first weights fit both {' and '.join(found)}; begin their names with one of those"
        )
    part = next(iter(found.values()), {})
    return part if any(np.ndim(own[name]) for name in own.keys() - part) else None


def _refuse_split_layers(own: Weights, part: Weights) -> None:
    """A layer's weights work only together, as a batch norm's do with its statistics."""
    layers = {name.rpartition(".")[0] for name in part}
    left_out = (name for name in own if name not in part and not is_extra_state(name))
    if missing := [name for name in left_out if name.rpartition(".")[0] in layers]:
        raise ConfigError(
            f"the first weights lack {', '.join(missing[:8])}; give all of a layer's weights, as "
            "its state_dict() has them, or none"
        )


async def _refuse_if_the_agent_objects(client: Client, key: str, part: Weights) -> None:
    if client.serves(_OBJECTION) and (cause := await client.call(_OBJECTION, key, list(part))):
        raise ConfigError(cause)


def _parts_without(own: Iterable[str], given: Iterable[str]) -> list[str]:
    """The largest parts of a network in which no weight was given."""
    touched = {path for name in given for path in _paths_to(name)}
    firsts = (next((path for path in _paths_to(name) if path not in touched), "") for name in own)
    return list(dict.fromkeys(filter(None, firsts)))


def _paths_to(name: str) -> list[str]:
    """For "actor.0.bias", they are "actor", "actor.0" and "actor.0.bias"."""
    return [name.rsplit(".", depth)[0] for depth in range(name.count("."), -1, -1)]


def _read_checkpoint(path: Path, best: bool = False) -> Checkpoint:
    try:
        return load_checkpoint(path, name=BEST if best else None)
    except CheckpointError as error:
        raise ConfigError(str(error)) from None


def _offers_in(path: Path) -> Offers:
    if not path.is_dir():
        return {"": _read_file(path)}
    checkpoint = _read_checkpoint(path)
    modules = {
        key.removeprefix(names.KEPT): kept["state"]
        for key, kept in checkpoint.store.items()
        if key.startswith(names.KEPT) and kept["module"]
    }
    return modules | checkpoint.weights


def _read_file(path: Path) -> Weights:
    if path.suffix != ".safetensors":
        import torch

    state: Any
    try:
        if path.suffix == ".safetensors":
            state = read_weights(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        if isinstance(state, dict):
            state = next((state[k] for k in _WRAPPERS if isinstance(state.get(k), dict)), state)
        return as_weights(snapshot(state))
    except pickle.UnpicklingError:
        cause = "it holds more than weights; save module.state_dict(), or use .safetensors"
    except Exception as error:  # Each reader has its own errors for a damaged file.
        cause = str(error).partition("\n")[0] or type(error).__name__
    raise ConfigError(f"cannot read weights from {path}: {cause}")
