"""A copy of a module that computes with its own weights, and never with the original's.

`copy.deepcopy` alone does not give that. It shares functions, so a lambda over the module's layers,
a hook, or a `forward` that was compiled in place would go on using the original. It separates a
weight from its views. And it refuses a tensor that autograd has computed, such as a kept
activation.

deepcopy takes an object's copy from its memo if one is there. So copies of those tensors and
functions are put in the memo first. A function's copy starts with empty cells, which are filled
once the layers that they refer to have been copied. A copy that can still reach the original is
refused.
"""

import contextlib
import copy
import functools
import operator
import weakref
from collections.abc import Iterable, Iterator
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import nn

from asyncrl.errors import ConfigError
from asyncrl.models.torch.attributes import address_of
from asyncrl.models.torch.references import (
    CACHED_FUNCTION,
    global_names,
    held_by,
    in_use,
    reachable,
    used_by,
    used_through,
)

M = TypeVar("M", bound=nn.Module)

_REFERENCES = MethodType, BuiltinMethodType, CACHED_FUNCTION, weakref.ref
"""What deepcopy shares with the original, in whole or in part, besides functions."""


@torch.no_grad()  # Or a scripted module's parameters would be copied as results of autograd.
def copy_module(module: M, methods: Iterable[str] = ()) -> M:
    """A deep copy whose lambdas, hooks and views use its own weights.

    `methods` are those that will be called, besides `forward`.
    """
    return cast(M, _Copier(module).copy(methods))


class _Copier:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._weights = [*module.parameters(), *module.buffers()]
        self._parts = {id(part): part for part in [*module.modules(), *self._weights]}
        self._storages = set(map(address_of, self._weights)) - {0}
        self._memo: dict[int, Any] = {}

    def copy(self, methods: Iterable[str]) -> nn.Module:
        held = list(reachable([self._module], held_by))
        found = list(reachable(held, used_by))
        self._refuse_uncopyable()
        self._copy_views(found)
        for tensor in held:
            if isinstance(tensor, torch.Tensor) and not tensor.is_leaf:
                self._memo.setdefault(id(tensor), tensor.detach().clone())

        functions = [value for value in found if isinstance(value, FunctionType)]
        linked = [function for function in functions if self._uses_module([function])]
        for function in linked:
            self._memo[id(function)] = self._with_empty_cells(function)
        duplicate = copy.deepcopy(self._module, self._memo)
        for function in linked:
            self._fill(self._memo[id(function)], function)
        if linked:
            self._swap_functions()
        for old, new in zip(self._module.modules(), duplicate.modules(), strict=True):
            for name, value in vars(old).items():
                if name in vars(new):
                    vars(new)[name] = self._relinked(value, vars(new)[name])

        self._refuse_links(duplicate, methods)
        return duplicate

    def _swap_functions(self) -> None:
        """Put the copies of functions in their places. From Python 3.14, deepcopy ignores them."""
        for holder in [new for old, new in self._memo.items() if old != id(self._memo)]:
            if isinstance(holder, list):
                holder[:] = map(self._swapped, holder)
            elif isinstance(holder, functools.partial):
                state = holder.func, holder.args, holder.keywords, vars(holder)
                holder.__setstate__(self._swapped(state))  # type: ignore[attr-defined]
            for table in holder, getattr(holder, "__dict__", None):
                for key, value in list(table.items()) if isinstance(table, dict) else ():
                    if (swapped := self._swapped(value)) is not value:
                        table[key] = swapped  # type: ignore[index]
            for slot in _slots_of(holder):
                with contextlib.suppress(AttributeError):
                    slot.__set__(holder, self._swapped(slot.__get__(holder)))

    def _swapped(self, value: Any) -> Any:
        if type(value) is FunctionType:
            return self._memo.get(id(value), value)
        if type(value) is MethodType:
            return MethodType(self._swapped(value.__func__), value.__self__)
        if isinstance(value, tuple):
            items = list(map(self._swapped, value))
            if any(map(operator.is_not, items, value)):
                return getattr(value, "_make", tuple)(items)
        return value

    def _relinked(self, old: Any, new: Any) -> Any:
        """deepcopy's `new` for `old`, unless it is a reference that still leads to the original."""
        if type(old) is list is type(new) and len(old) == len(new):  # such as an LSTM's weak ones
            new[:] = map(self._relinked, old, new)
        is_shared = isinstance(old, _REFERENCES) and self._uses_module([old])
        return self._copied(old) if is_shared else new

    def _is_part(self, value: Any) -> bool:
        return id(value) in self._parts or address_of(value) in self._storages

    def _uses_module(self, values: Iterable[Any]) -> bool:
        return any(map(self._is_part, reachable(values, used_by)))

    def _refuse_uncopyable(self) -> None:
        """Refuse views whose copies would get memory of their own, which no publish would reach."""

        def outside_scripts(value: Any) -> list[Any]:
            is_script = isinstance(value, torch.jit.ScriptModule)
            return [] if is_script else [*held_by(value), *used_by(value)]

        for value in reachable([self._module], outside_scripts):
            if isinstance(value, np.ndarray) and any(map(self._is_part, _bases_of(value))):
                raise _stale("the module keeps a NumPy view of one of its weights")
            if isinstance(value, torch.ScriptMethod):
                raise _stale(f"the module keeps the scripted method {value.name!r}")
            is_apart = isinstance(value, torch.jit.ScriptModule) and id(value) not in self._parts
            if is_apart and any(map(self._is_part, value.parameters())):
                raise _stale("the module keeps a traced layer that is not one of its submodules")

    def _copy_views(self, found: list[Any]) -> None:
        """Keep views shared. deepcopy would give each `Parameter` a storage of its own."""
        views = [value for value in found if id(value) not in self._parts and self._is_part(value)]
        for view in views:
            self._memo[id(view)] = copy.deepcopy(view.detach(), self._memo)
        viewed = set(map(address_of, views))
        for weight in self._weights:
            if address_of(weight) in viewed:
                copy.deepcopy(weight, self._memo).data = copy.deepcopy(weight.detach(), self._memo)

    def _with_empty_cells(self, function: FunctionType) -> FunctionType:
        """Copy a function.

        Cells that do not lead to the module stay shared, such as a hook's list.
        """
        cells = [
            CellType() if self._uses_module(used_through(cell, function)) else cell
            for cell in function.__closure__ or ()
        ]
        return FunctionType(function.__code__, function.__globals__, closure=tuple(cells))

    def _fill(self, duplicate: FunctionType, original: FunctionType) -> None:
        def relink(value: Any) -> Any:
            is_linked = self._uses_module(used_through(value, original))
            return self._copied(value) if is_linked else value

        for new, old in zip(duplicate.__closure__ or (), original.__closure__ or (), strict=True):
            if new is not old:
                new.cell_contents = self._copied(old.cell_contents)
        duplicate.__defaults__ = tuple(map(relink, original.__defaults__ or ()))
        keyword_defaults = original.__kwdefaults__ or {}
        duplicate.__kwdefaults__ = {name: relink(value) for name, value in keyword_defaults.items()}
        vars(duplicate).update({name: relink(value) for name, value in vars(original).items()})

    def _copied(self, value: Any) -> Any:
        if isinstance(value, MethodType):
            return MethodType(self._copied(value.__func__), self._copied(value.__self__))
        if isinstance(value, BuiltinMethodType):
            return getattr(self._copied(value.__self__), value.__name__)
        if isinstance(value, CACHED_FUNCTION):
            return functools.lru_cache(**value.cache_parameters())(self._copied(value.__wrapped__))
        if isinstance(value, weakref.ref):
            return weakref.ref(self._copied(value()))
        return self._swapped(copy.deepcopy(value, self._memo))

    def _refuse_links(self, duplicate: nn.Module, methods: Iterable[str]) -> None:
        found = in_use(duplicate, methods)
        for function in [value for value in found if isinstance(value, FunctionType)]:
            for name in global_names(function):
                if self._is_part(function.__globals__.get(name)):
                    raise _stale(f"the module's {function.__qualname__} uses the global {name!r}")
        for value in filter(self._is_part, found):
            raise _stale(
                f"the module uses its {type(value).__name__} through a reference that cannot be "
                "copied, such as a variable that its class closes over"
            )


def _stale(cause: str) -> ConfigError:
    return ConfigError(
        f"{cause}, which would keep its old weights after a publish; "
        "use it in a method, through `self`"
    )


def _slots_of(value: Any) -> list[MemberDescriptorType]:
    bases = [base for base in type(value).__mro__ if "__slots__" in vars(base)]
    members = (member for base in bases for member in vars(base).values())
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def _bases_of(array: Any) -> Iterator[Any]:
    while isinstance(array, np.ndarray):
        array = array.base
        yield array
