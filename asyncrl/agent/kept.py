"""The state of the objects that a learner keeps, as nests."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncrl.errors import CheckpointError, ConfigError, RunError
from asyncrl.models.model import Weights, misfits
from asyncrl.nests.nest import Nest, map_leaves


def state_of(name: str, kept: Any) -> Nest:
    """Tensors travel as arrays, so `tensors` notes which leaves to turn back, and to what dtype."""
    if hasattr(kept, "state_dict") and hasattr(kept, "load_state_dict"):
        state = kept.state_dict()
    elif isinstance(kept, np.random.Generator):
        state = kept.bit_generator.state
    elif isinstance(kept, dict | list | np.ndarray):
        state = kept
    else:
        raise ConfigError(
            f"cannot keep {name}, a {type(kept).__name__}: it needs state_dict and "
            "load_state_dict, or to be a dict, a list, an array or a NumPy Generator"
        )
    if is_module(kept) and any(parameter.isnan().any() for parameter in kept.parameters()):
        raise RunError(f"{name} holds NaN: the learner has diverged; lower its learning rate")
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    dtypes = map_leaves(lambda leaf: str(leaf.dtype) if isinstance(leaf, tensor) else "", state)
    return {"state": state, "tensors": dtypes, "module": is_module(kept)}


def restore(name: str, kept: Any, saved: Nest) -> None:
    """Load in place."""
    try:
        state = map_leaves(_as_it_was, saved["state"], saved["tensors"])
        if hasattr(kept, "load_state_dict"):
            kept.load_state_dict(state)
        elif isinstance(kept, np.random.Generator):
            kept.bit_generator.state = state
        elif isinstance(kept, dict):
            kept.update(state)
        else:
            kept[:] = state
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"the saved {name} does not fit this learner: {error}") from error


def start_from(name: str, kept: Any, offers: Mapping[str, Weights]) -> bool:
    """Give a module the offered weights of its own name, or else the first that fit it."""
    if not is_module(kept):
        return False
    for offer in sorted(offers, key=lambda offer: offer != name):
        if not misfits(kept.state_dict(), offers[offer]):
            restore(name, kept, state_of(name, kept) | {"state": offers[offer]})
            return True
    return False


def is_module(kept: Any) -> bool:
    return isinstance(kept, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _as_it_was(leaf: Any, dtype: str) -> Any:
    if not dtype:
        return leaf
    import torch

    return torch.tensor(leaf, dtype=vars(torch)[dtype.removeprefix("torch.")])
