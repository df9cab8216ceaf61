"""Converting between a module's `state_dict` and the weights that travel.

Tensors travel as arrays, so extra state does not say which of its arrays were tensors. Each array
is loaded as the type of the value that it replaces. A new array becomes a tensor, unless the
module's current extra state has only NumPy arrays.

Most modules have no hooks or methods of their own for their state. Their tensors are read and
written directly, since torch's `load_state_dict` would be most of a small publish's cost.
"""

import functools
from typing import Any

import numpy as np
import torch

from asyncrl.errors import RequestError
from asyncrl.models.model import Weights, is_extra_state, is_numeric_array, misfits
from asyncrl.models.torch.tensors import as_tensors, tensors_of, to_torch
from asyncrl.nests.nest import Nest, leaves, map_by_example, snapshot

_STATE_METHODS = frozenset(
    {"state_dict", "_save_to_state_dict", "get_extra_state"}
    | {"load_state_dict", "_load_from_state_dict", "set_extra_state"}
)
_PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})


def weights_of(module: torch.nn.Module) -> Weights:
    """The module's `state_dict`, without what cannot travel."""
    return _plain_state(module) or {
        name: value
        for name, value in module.state_dict().items()
        if isinstance(value, torch.Tensor) or (is_extra_state(name) and _can_travel(value))
    }


def load_weights(module: torch.nn.Module, weights: Weights) -> None:
    """Check that they fit, and load them. Tensors of extra state go to the module's device."""
    plain = _plain_state(module)
    own = plain or weights_of(module)
    if problem := misfits(own, weights):
        raise RequestError(problem)
    state = {}
    for name, value in weights.items():
        if is_extra_state(name):
            has_arrays = any(isinstance(leaf, np.ndarray) for leaf in leaves(own[name]))
            only_arrays = has_arrays and not tensors_of(own[name])
            device = None if only_arrays else _device_of(module, own)
            like = functools.partial(_like, device=device)
            state[name] = map_by_example(like, snapshot(value), own[name])
            continue
        state[name] = tensor = as_tensors(value)
        if not torch.can_cast(tensor.dtype, own[name].dtype):
            raise RequestError(f"{name} is {np.asarray(value).dtype}, not {own[name].dtype}")
    with torch.inference_mode():  # A buffer that `forward` made can be changed only there.
        if plain:
            for name, tensor in plain.items():
                tensor.copy_(state[name])
        else:
            module.load_state_dict(state, strict=False)


def _plain_state(module: torch.nn.Module) -> dict[str, torch.Tensor] | None:
    """The tensors that `state_dict` would give, or None if any submodule customises its state."""
    state: dict[str, torch.Tensor] = {}
    for prefix, part in _parts(module):
        if _has_own_say(part):
            return None
        for name, parameter in part._parameters.items():
            if parameter is not None:
                state[prefix + name] = parameter
        for name, buffer in part._buffers.items():
            if buffer is not None and name not in part._non_persistent_buffers_set:
                state[prefix + name] = buffer
    return state if _PLAIN_TENSORS.issuperset(map(type, state.values())) else None


def _parts(module: torch.nn.Module, prefix: str = "") -> list[tuple[str, torch.nn.Module]]:
    """The module and all inside it, each with the prefix of its weights' names."""
    parts = [(prefix, module)]
    for name, child in module._modules.items():
        if child is not None:
            parts += _parts(child, f"{prefix}{name}.")
    return parts


def _has_own_say(part: torch.nn.Module) -> bool:
    kind: type = type(part)
    return bool(
        _overrides_state_methods(kind)
        or not vars(part).keys().isdisjoint(_STATE_METHODS)
        or part._state_dict_pre_hooks
        or part._state_dict_hooks
        or part._load_state_dict_pre_hooks
        or part._load_state_dict_post_hooks
    )


@functools.lru_cache(maxsize=256)
def _overrides_state_methods(kind: type) -> bool:
    if issubclass(kind, torch.jit.ScriptModule):
        return True
    return any(getattr(kind, name) is not getattr(torch.nn.Module, name) for name in _STATE_METHODS)


def _device_of(module: torch.nn.Module, own: Weights) -> torch.device:
    tensors = [*module.parameters(), *module.buffers(), *tensors_of(own)]
    return tensors[0].device if tensors else torch.device("cpu")


def _like(value: Any, own: Any, device: torch.device | None) -> Any:
    """A leaf as the type of the leaf that it replaces.

    Without a `device`, a new array stays an array.
    """
    if not is_numeric_array(value) or isinstance(own, np.ndarray):
        return value
    if not isinstance(own, torch.Tensor):
        return value if device is None else to_torch(value, device)
    tensor = to_torch(value, device)
    was_widened = own.dtype is torch.bfloat16 and tensor.dtype is torch.float32
    return tensor.bfloat16() if was_widened else tensor


def _can_travel(nest: Nest) -> bool:
    try:
        snapshot(nest)
    except RequestError:
        return False
    return True
