"""What a module holds, and what its functions can reach."""

import collections
import dis
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

from torch import nn

CACHED_FUNCTION = type(functools.cache(len))
_DECORATORS = staticmethod, classmethod


def reachable(roots: Iterable[Any], links: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            waiting.extend(links(value))


def held_by(value: Any) -> Iterable[Any]:
    """What `value` has in its items and attributes. Functions and classes are not opened."""
    if isinstance(value, FunctionType | ModuleType | type):
        return ()
    return [*_items_of(value), *_attributes_of(value).values()]


def users_methods(kinds: Iterable[type]) -> dict[str, list[FunctionType]]:
    """The methods that these classes have from the user, and not from torch or Python, by name."""
    by_name = collections.defaultdict(list)
    for base in {base for kind in kinds for base in kind.__mro__}:
        if base.__module__.partition(".")[0] not in ("torch", *sys.stdlib_module_names):
            for name, member in vars(base).items():
                if function := _function_of(member):
                    by_name[name].append(function)
    return by_name


def _function_of(member: Any) -> FunctionType | None:
    inner = member.__func__ if type(member) in _DECORATORS else member
    function = inner.fget if isinstance(inner, property) else inner
    return function if isinstance(function, FunctionType) else None


def in_use(module: nn.Module, methods: Iterable[str]) -> list[Any]:
    """All that a call of the module, or of one of these methods, may use."""
    held = list(reachable([module], held_by))
    by_name = users_methods(set(map(type, held)))

    def names_in(name: str) -> list[str]:
        return [found for one in by_name[name] for found in _names_in_method(one)]

    names = reachable(["__call__", "forward", *methods], names_in)
    called = [function for name in names for function in by_name[name]]
    return list(reachable([*held, *called], used_by))


class Usage(NamedTuple):
    """The names of the attributes that a module's passes may use."""

    named: frozenset[str]
    assigned: frozenset[str]


def usage_of(module: nn.Module, methods: Iterable[str]) -> Usage:
    functions = [one for one in in_use(module, methods) if isinstance(one, FunctionType)]
    named: set[str] = set()
    assigned: set[str] = set()
    for code in (code for function in functions for code in _codes(function.__code__)):
        texts = [text for text in code.co_consts if isinstance(text, str) and text.isidentifier()]
        named.update(code.co_names, texts)
        assigned.update(_operands_of(code, "STORE_ATTR"))
        if "register_buffer" in code.co_names or "setattr" in code.co_names:
            assigned.update(texts)
    return Usage(frozenset(named), frozenset(assigned))


def used_by(value: Any) -> Iterable[Any]:
    """Like `held_by`, but it looks inside functions, and not inside plain objects outside them."""
    if isinstance(value, FunctionType):
        captured = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
        return [found for one in captured for found in used_through(one, value)]
    return vars(value).values() if isinstance(value, nn.Module) else _items_of(value)


def used_through(value: Any, function: FunctionType) -> Iterator[Any]:
    """What the function can use through a value that it has captured.

    For a plain object, only the attributes that the function or its helpers name count. For
    example, a hook may count calls in a trainer, which holds the module but is not a part of it.
    """
    names = {name for one in reachable([function], _helpers_of) for name in _names(one.__code__)}

    def links(found: Any) -> Iterable[Any]:
        if isinstance(found, FunctionType | ModuleType | type | nn.Module):
            return ()
        attributes = _attributes_of(found)
        named = _with_names_in_methods(type(found), names) if attributes else ()
        return [*_items_of(found), *(attributes[name] for name in named if name in attributes)]

    return reachable([value], links)


def global_names(function: FunctionType) -> tuple[str, ...]:
    return _operands_of(function.__code__, "LOAD_GLOBAL")


@functools.lru_cache(maxsize=4096)  # Disassembling would be a third of each clone's time.
def _operands_of(outermost: CodeType, opname: str) -> tuple[str, ...]:
    steps = (step for code in _codes(outermost) for step in dis.get_instructions(code))
    return tuple(step.argval for step in steps if step.opname == opname)


def _helpers_of(function: FunctionType) -> list[FunctionType]:
    """The functions that it has captured, and those of its own file that it names."""
    scope = function.__globals__
    captured = [item for cell in function.__closure__ or () for item in _items_of(cell)]
    named = [scope.get(name) for name in _names(function.__code__)]
    own = [one for one in named if getattr(one, "__globals__", None) is scope]
    return [one for one in captured + own if isinstance(one, FunctionType)]


def _with_names_in_methods(kind: type, names: set[str]) -> Iterator[str]:
    def names_in_method(name: str) -> Iterable[str]:
        method = getattr(kind, name, None)
        method = method.fget if isinstance(method, property) else method
        return _names(method.__code__) if isinstance(method, FunctionType) else ()

    return reachable([*names, "__call__"], names_in_method)


def _names_in_method(method: FunctionType) -> list[str]:
    """The names that it uses, under decorators such as `torch.no_grad()` too."""
    layers = [one for one in (method, inspect.unwrap(method)) if isinstance(one, FunctionType)]
    return [name for one in layers for name in _names(one.__code__)]


def _names(code: CodeType) -> Iterator[str]:
    return (name for one in _codes(code) for name in one.co_names)


def _codes(code: CodeType) -> Iterator[CodeType]:
    """This code, and that of the functions inside it."""
    return reachable([code], lambda one: [c for c in one.co_consts if isinstance(c, CodeType)])


def _attributes_of(value: Any) -> dict[str, Any]:
    attributes = getattr(value, "__dict__", {})
    if not hasattr(type(value), "__slots__"):
        return attributes
    members = (pair for base in type(value).__mro__ for pair in vars(base).items())
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    return {name: getattr(value, name, None) for name in slots} | dict(attributes)


def _items_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return list(value)
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]  # The first is an empty one.
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, CACHED_FUNCTION):
        return [value.__wrapped__]
    return [value()] if isinstance(value, weakref.ref) else ()
