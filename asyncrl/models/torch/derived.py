"""Values that a module has computed from its weights and kept, which a publish would leave stale.

They look like any constant, such as a table of positions, so it takes evidence to tell them apart.
A value counts as *derived* from a weight if the module's source code computes it from that weight,
if autograd has recorded that, or if it repeats that weight's numbers.
"""

import ast
import contextlib
import inspect
import zlib
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.errors import RequestError
from asyncrl.models.torch.attributes import AsBound, Place, address_of, is_same
from asyncrl.models.torch.formulas import formulas_of, tensors_behind
from asyncrl.models.torch.references import reachable
from asyncrl.nests.nest import leaves

_SAMPLE = 64
_LEAST_SAMPLE = 4


class Derived:
    """A module's derived values. Give it the user's module, which has autograd's record."""

    def __init__(self, module: nn.Module, as_bound: AsBound) -> None:
        self._as_bound = as_bound
        self._sources: dict[Place, dict[str, int]] = {}
        """For each derived value: the names of its weights, with their checksums at the time."""
        weights = _weights_of(module)
        closed_over = dict(_closed_over(module))
        self._lambdas = set(closed_over)
        for place in [*as_bound.values, *closed_over]:
            holder = place.holder_in(module)
            # torch's `weight_norm` and `prune` compute their `weight` afresh in such a hook.
            if getattr(holder, "_forward_pre_hooks", None) and place.name == "weight":
                continue
            is_closure = place in closed_over
            numbers = _floats_in(closed_over[place] if is_closure else place.value_in(module))
            if not numbers:
                continue
            evidence = [one for tensor in numbers for one in _by_autograd(tensor)]
            evidence += [] if is_closure else tensors_behind(holder, place.name)
            found = set(map(address_of, evidence)) - {0}
            sources = [
                name
                for name, weight in weights.items()
                if address_of(weight) in found or _is_copy_of(numbers, name, weight, module)
            ]
            if sources:
                self._sources[place] = {name: _checksum(weights[name]) for name in sources}

    def check(self, module: nn.Module) -> None:
        """After a load: clear each stale value that a pass computes again, and refuse any other."""
        weights = _weights_of(module) if self._sources else {}
        for place, sources in self._sources.items():
            changed = [name for name, old in sources.items() if _checksum(weights[name]) != old]
            if changed and (place in self._lambdas or not self._renew(place, module)):
                raise RequestError(
                    f"the module computed its `{place}` from {changed[0]}, and would go on using "
                    "the old values; compute it in `forward` or in a functools.cached_property, "
                    "or make it a persistent buffer, which is published too"
                )

    def _renew(self, place: Place, module: nn.Module) -> bool:
        """Clear a cache that a pass had filled before the module was bound, if it is one.

        The holder's other attributes that passes assign, such as a flag, start afresh with it.
        """
        if not is_same(place.value_in(module), self._as_bound.values[place]):
            return True  # A hook of `load_state_dict` has computed it afresh.
        holder = place.holder_in(module)
        usage = self._as_bound.usage
        kind: type = type(holder)
        first: dict[str, list[ast.expr]] = {}
        for term, formulas in formulas_of(kind).items():
            name = term.text.removeprefix("self.")
            in_a_pass = {one.method for one in formulas} & {"forward", *usage.named} - {"__init__"}
            if not term.method and name.isidentifier() and in_a_pass:
                first[name] = [one.value for one in formulas if one.method == "__init__"]
        if place.name not in first:
            return place.name in usage.assigned  # such as by a hook, in each pass
        for name, values in first.items():
            with contextlib.suppress(ValueError, AttributeError):  # Only literals are known.
                if len(values) == 1:
                    setattr(holder, name, ast.literal_eval(values[0]))
                elif name == place.name and not values:
                    delattr(holder, name)
        return True


def _closed_over(module: nn.Module) -> Iterator[tuple[Place, list[Tensor]]]:
    """The module's lambdas, each with the tensors in its closure that are not weights."""
    weights = set(map(address_of, _weights_of(module).values()))
    for path, part in module.named_modules():
        for name, value in vars(part).items():
            if isinstance(value, FunctionType):
                variables = inspect.getclosurevars(value).nonlocals.values()
                tensors = [one for one in variables if isinstance(one, Tensor)]
                own = [one for one in tensors if address_of(one) not in weights]
                yield Place(tuple(filter(None, path.split("."))), name), own


def _weights_of(module: nn.Module) -> dict[str, Tensor]:
    state = module.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _floats_in(nest: Any) -> list[Tensor]:
    found = []
    for leaf in leaves(nest):
        if isinstance(leaf, float | np.ndarray | np.floating):
            if np.asarray(leaf).dtype.kind in "fi":
                found.append(torch.tensor(np.array(leaf, np.float64)))
        elif isinstance(leaf, Tensor):
            found.append(leaf)
    return found


def _checksum(weight: Tensor) -> int:
    flat = weight.detach().cpu().contiguous().reshape(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def _by_autograd(tensor: Tensor) -> list[Tensor]:
    steps = reachable(
        [tensor.grad_fn], lambda one: [n for n, _ in one.next_functions] if one else []
    )
    return [step.variable for step in steps if hasattr(step, "variable")]


def _sample_of(tensor: Tensor) -> list[float]:
    """Some of its numbers. Round ones, such as 0.5, would prove nothing, and are left out."""
    flat = tensor.detach().reshape(-1)
    sample = flat[:: max(1, len(flat) // _SAMPLE)].real.float().cpu().unique()
    return sample[sample != sample.half().float()].tolist()


def _is_copy_of(numbers: list[Tensor], name: str, weight: Tensor, module: nn.Module) -> bool:
    """Whether one of the tensors repeats the weight's numbers, and is not where they came from."""
    copies = [one for one in numbers if _repeats(one, weight)]
    path, _, attribute = name.rpartition(".")
    origins = tensors_behind(module.get_submodule(path), attribute) if copies else []
    return any(not any(one is origin for origin in origins) for one in copies)


def _repeats(tensor: Tensor, weight: Tensor) -> bool:
    if weight.dtype is not torch.float32:
        return False
    if tensor.dtype in (torch.float16, torch.bfloat16):  # All of its numbers are round.
        rounded = weight.detach().to(tensor).unique() if weight.numel() == tensor.numel() else None
        return (
            rounded is not None and len(rounded) >= _LEAST_SAMPLE and rounded.equal(tensor.unique())
        )
    sample = _sample_of(tensor)
    return len(sample) >= _LEAST_SAMPLE and all((weight == one).any() for one in sample)
