"""What a module holds besides its weights, which no publish brings.

A version is the module as it was bound, with that version's weights. So before each load, whatever
earlier passes have left in the module is undone: a cache that they filled from the old weights, or
a buffer that they wrote to.
"""

import collections
import copy
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from asyncrl.models.torch.references import CACHED_FUNCTION, Usage, usage_of

_SCALARS = type(None), bool, int, float, complex, str, bytes, np.generic
_LIBRARIES = frozenset({"torch", "numpy", *sys.stdlib_module_names}) - {"types"}
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_ABSENT = object()


class Place(NamedTuple):
    """An attribute of the module, of a submodule, or of a plain object that one of those holds."""

    path: tuple[str, ...]
    """The attributes that lead from the module to the holder."""
    name: str

    def holder_in(self, module: Any) -> Any:
        return functools.reduce(lambda one, name: getattr(one, name, None), self.path, module)

    def value_in(self, module: nn.Module) -> Any:
        return getattr(self.holder_in(module), self.name, _ABSENT)

    def __str__(self) -> str:
        return ".".join([*self.path, self.name])


class AsBound:
    """The attributes that a pass may change, with the values that they had at first."""

    def __init__(self, module: nn.Module, methods: Iterable[str]) -> None:
        self.usage: Usage = usage_of(module, methods)
        self.values: dict[Place, Any] = {}
        self._absent: list[Place] = []
        """The attributes that a pass may add."""
        weights = {address_of(one) for one in module.state_dict().values()} - {0}
        for path, holder in _holders(module):
            attributes = _attributes_of(holder)
            self._absent += [Place(path, name) for name in self.usage.assigned - attributes.keys()]
            for name in self.usage.named & attributes.keys():
                value = attributes[name]
                is_fixed = isinstance(value, _SCALARS) and not isinstance(value, float)
                if _is_data(value, weights) and (name in self.usage.assigned or not is_fixed):
                    self.values[Place(path, name)] = value
        self.values = copy.deepcopy(self.values)

    def restore(self, module: nn.Module) -> bool:
        """Undo what passes have changed. Returns whether there was anything."""
        added = [one for one in self._absent if one.name in _attributes_of(one.holder_in(module))]
        for place in added:
            delattr(place.holder_in(module), place.name)
        changed = {
            place: value
            for place, value in self.values.items()
            if not is_same(place.value_in(module), value)
        }
        for place, value in copy.deepcopy(changed).items():
            setattr(place.holder_in(module), place.name, value)
        had_cached = [_forget_cached(part) for part in module.modules()]
        return bool(added or changed or any(had_cached))


def is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, torch.Tensor):
        return one.dtype == other.dtype and one.device == other.device and torch.equal(one, other)
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple | collections.deque):
        return len(one) == len(other) and all(map(is_same, one, other))
    return np.array_equal(one, other) if isinstance(one, np.ndarray) else bool(one == other)


def address_of(value: Any) -> int:
    """The address of a plain tensor's memory, or else 0."""
    is_plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout is torch.strided
    return value.untyped_storage().data_ptr() if is_plain else 0


def _holders(
    holder: Any, path: tuple[str, ...] = (), seen: set[int] | None = None
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The module, its submodules, and the objects of the user's classes that they hold."""
    seen = set() if seen is None else seen
    if id(holder) in seen or isinstance(holder, torch.jit.ScriptModule):
        return
    seen.add(id(holder))
    yield path, holder
    for name, value in _attributes_of(holder).items():
        is_users = type(value).__module__.partition(".")[0] not in _LIBRARIES
        may_be_shared = hasattr(type(value), "__deepcopy__")  # among all copies of the module
        if isinstance(value, nn.Module) or (is_users and not may_be_shared):
            yield from _holders(value, (*path, name), seen)


def _attributes_of(holder: Any) -> dict[str, Any]:
    if not isinstance(holder, nn.Module):
        return {} if isinstance(holder, type) else getattr(holder, "__dict__", {})
    own = {name: value for name, value in vars(holder).items() if name not in _OF_EVERY_MODULE}
    return own | holder._buffers | holder._modules


def _is_data(value: Any, weights: set[int]) -> bool:
    """Whether it is a nest of numbers and arrays, none of which is a weight or a view of one."""
    if isinstance(value, dict | list | tuple | set | collections.deque):
        items = value.values() if isinstance(value, dict) else value
        return all(_is_data(item, weights) for item in items)
    if isinstance(value, torch.Tensor):
        is_plain = type(value) is torch.Tensor and value.layout is torch.strided
        return is_plain and address_of(value) not in weights
    return isinstance(value, (*_SCALARS, np.ndarray))


def _forget_cached(part: nn.Module) -> bool:
    """Clear its cached properties and methods. Returns whether a value may have been dropped."""
    kind: type = type(part)
    has_dropped = False
    for name, member in _cached_members(kind):
        if isinstance(member, functools.cached_property):
            has_dropped |= vars(part).pop(name, _ABSENT) is not _ABSENT
        else:  # All copies of the module share this cache.
            member.cache_clear()
            has_dropped = True
    return has_dropped


@functools.lru_cache(maxsize=256)
def _cached_members(kind: type) -> list[tuple[str, Any]]:
    members = (pair for base in kind.__mro__ for pair in vars(base).items())
    kinds = functools.cached_property, CACHED_FUNCTION
    return [(name, member) for name, member in members if isinstance(member, kinds)]
