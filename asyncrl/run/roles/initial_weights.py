"""Starting a run from other weights: another run's, or a user's file."""

import pickle
from pathlib import Path
from typing import Any

from asyncrl import names
from asyncrl.checkpoints.folder import load_checkpoint
from asyncrl.checkpoints.format import read_weights
from asyncrl.client.client import Client
from asyncrl.errors import CheckpointError, ConfigError, RequestError
from asyncrl.models.model import Weights, as_weights, misfits, renamed_to_fit
from asyncrl.nests.nest import snapshot

_WRAPPERS = ("state_dict", "model_state_dict", "model")


async def publish_initial(client: Client, path: Path) -> None:
    """Publish to each key the weights of its name, or else any that fit.

    All the weights also go into the store, where the learner's `keep` finds them.
    """
    offers = _read(path)
    problems, fitted = [], False
    for key in (await client.stats())["keys"]:
        try:
            own, _ = await client.model(key).weights()
        except RequestError:  # a function
            continue
        if not own:
            continue
        choices = [offers[key]] if key in offers else list(offers.values())
        choices = [renamed_to_fit(own, weights) for weights in choices]
        if fitting := [weights for weights in choices if not misfits(own, weights)]:
            await client.model(key).publish(fitting[0])
            fitted = True
        elif choices:
            problems.append(f"for {key!r}, {misfits(own, choices[0])}")
            if key in offers:
                fitted = False
                break
    if not fitted:
        raise ConfigError(f"the weights in {path} do not fit: {'; '.join(problems) or 'no model'}")
    await client.store.set(names.INITIAL, offers)


def _read(path: Path) -> dict[str, Weights]:
    """Sets of weights, by the name of their key or kept module. A plain file's name is ""."""
    if not path.is_dir():
        return {"": _read_file(path)}
    try:
        checkpoint = load_checkpoint(path)
    except CheckpointError as error:
        raise ConfigError(str(error)) from None
    modules = {
        key.removeprefix(names.KEPT): kept["state"]
        for key, kept in checkpoint.store.items()
        if key.startswith(names.KEPT) and kept["module"]
    }
    return modules | checkpoint.weights


def _read_file(path: Path) -> Weights:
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
