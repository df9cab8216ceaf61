"""The user's classes and functions in a config: by name, or as the objects themselves.

A config is text, in the run's folder and on the network. So an object that is given from Python
becomes a `Given`: a string with the object's name, which also carries the object. The object
travels only through the private pipe to a child process. Everywhere else, only the name is left.
"""

import functools
import importlib
import inspect
import pickle
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any, Self

from asyncrl.errors import ConfigError

_NAMELESS = "<from Python> "
"""The prefix of the name of an object that no other program can import."""

FOR_COMMANDS = (
    "evaluate_instances",
    "exportable",
    "rate_champions",
    "play_with_person",
    "mover",
    "default_key",
)
"""The functions of an agent that only some commands call, or `load_policy`."""
_AGENTS_PARTS = (
    *["Settings", "requirements", "setup", "play", "play_together", "learn", "evaluate", "roles"],
    *FOR_COMMANDS,
)


class Given(str):
    """An object's name, with the object.

    A child unpickles the object on first use, so a worker never loads a network.
    """

    _load: Callable[[], Any]

    def __new__(cls, name: str, load: Callable[[], Any]) -> Self:
        given = super().__new__(cls, name)
        given._load = load
        return given

    @functools.cached_property
    def target(self) -> Any:
        return self._load()

    def pickled(self) -> bytes:
        import cloudpickle

        try:
            return cloudpickle.dumps(self.target)
        except Exception as error:  # Pickling runs the object's own code.
            raise ConfigError(
                f"{self.removeprefix(_NAMELESS)} cannot be sent to the run's processes: {error}; "
                "have it make that itself, rather than refer to it, or train with serial=True"
            ) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return from_pickle, (str(self), self.pickled())

    def __deepcopy__(self, _: object) -> Self:
        return self


def from_pickle(name: str, pickled: bytes) -> Given:
    return Given(name, functools.partial(pickle.loads, pickled))


def named(value: Any) -> Any:
    """Wrap a class, a function or a name in `__main__` in a `Given`. Other values are unchanged."""
    if type(value) is str and value.startswith("__main__:"):
        value = getattr(sys.modules["__main__"], value.partition(":")[2], value)
    return Given(_name_of(value), lambda: value) if callable(value) else value


def nameless(value: Any) -> Given:
    return Given(_NAMELESS + getattr(value, "__name__", type(value).__name__), lambda: value)


def named_agent(agent: Any) -> Any:
    """An agent may be a module, or any other object that has a module's attributes."""
    plays = hasattr(agent, "play") or hasattr(agent, "play_together")
    if isinstance(agent, str) or not (isinstance(agent, ModuleType) or plays):
        return agent
    if isinstance(agent, ModuleType) and agent.__name__ != "__main__":
        return Given(agent.__name__, lambda: agent)
    found = {part: getattr(agent, part) for part in _AGENTS_PARTS if hasattr(agent, part)}
    _resolve_hints(found.get("Settings"))
    name = getattr(agent, "__name__", type(agent).__name__)
    return Given(_NAMELESS + name, lambda: SimpleNamespace(**found))


def givens_of(table: Mapping[str, Any]) -> Iterator[tuple[list[str], Given]]:
    """Each `Given` in a table, with the keys that lead to it."""
    for key, value in table.items():
        if isinstance(value, Given):
            yield [key], value
        elif isinstance(value, dict):
            yield from (([key, *inner], given) for inner, given in givens_of(value))


def names_code(value: str) -> bool:
    """True of "module:name" and of an object from Python, but not of "game(with=a:parameter)"."""
    return value.startswith(_NAMELESS) or ":" in value.partition("(")[0]


def short_name(name: str) -> str:
    return name.removeprefix(_NAMELESS)


def refuse_lost(name: str, key: str) -> None:
    if name.startswith(_NAMELESS):
        raise ConfigError(
            f"{key} was the Python object {short_name(name)}, which a run does not store; "
            f'give it again, as in load_config("RUN/config.toml", {{"{key}": ...}}), and pass that '
            f'config to train or load_policy, or name it with --set {key}="module:name"'
        )


def load_object(name: Any, key: str) -> Any:
    """The class or function that a config's value stands for. `key` is its key, for errors."""
    if isinstance(name, Given):
        return name.target
    if callable(name):
        return name
    refuse_lost(name, key)
    module, _, attribute = name.rpartition(":")
    if not module or not names_code(name):
        raise ConfigError(f'{key} must look like "module:name", not {name!r}')
    found = getattr(import_module(module.removesuffix(".py"), key), attribute, None)
    if not callable(found):
        raise ConfigError(f"{key}: {module} has no function or class {attribute!r}")
    return found


def import_module(
    module: str, key: str, fix: str = "install it, or put it beside the config"
) -> Any:
    try:
        return importlib.import_module(module)
    except (ModuleNotFoundError, TypeError) as error:
        raise ConfigError(f"{key}: cannot import {module}: {error}; {fix}") from None


def _resolve_hints(settings: Any) -> None:
    """Resolve annotations that are strings. A child would look them up in its own `__main__`."""
    for kind in getattr(settings, "__mro__", ()):
        if kind.__module__ == "__main__":
            hints = typing.get_type_hints(kind, include_extras=True)
            kind.__annotations__ = {name: hints[name] for name in inspect.get_annotations(kind)}


def _name_of(value: Any) -> str:
    """The name under which the value can be imported, if there is one."""
    module = getattr(value, "__module__", "")
    name = getattr(value, "__name__", "")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
        return f"{module}:{name}"
    return _NAMELESS + (name or type(value).__name__)
