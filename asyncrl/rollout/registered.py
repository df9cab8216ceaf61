"""Carrying an environment's id to a child process, when only this program has registered it.

The id's spec is pickled beside the config. The child keeps it until it makes the environment.
"""

import dataclasses
import pickle
import sys
from typing import Any

from asyncrl.config.objects import Given, load_object
from asyncrl.config.schema import EnvTable
from asyncrl.errors import ConfigError

_carried: dict[str, bytes] = {}
"""By its id: a spec, or the text that says why it could not be pickled."""


def pickled_spec(env_id: str | None) -> bytes | None:
    """None if this program does not know the id."""
    if env_id in _carried:
        return _carried[env_id]
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    specs = [spec for known, spec in registry.items() if is_called(known, env_id)]
    if not specs:
        return None
    spec = max(specs, key=lambda spec: spec.version or 0)
    try:
        return Given(f"env.id {env_id!r}", lambda: _self_contained(spec)).pickled()
    except ConfigError as error:  # The child may well register it itself, by importing the agent.
        return pickle.dumps(str(error))


def carry(env_id: str, pickled: bytes | None) -> str:
    """In the child."""
    if pickled:
        _carried[env_id] = pickled
    return env_id


def for_its_process(table: EnvTable) -> EnvTable:
    """A copy to pickle for the process of `mode = "process"`."""
    return dataclasses.replace(table, id=table.id and _CarriedId(table.id))


class _CarriedId(str):
    """It is unpickled as a plain id, whose spec has then been carried."""

    def __reduce__(self) -> tuple[Any, ...]:
        return carry, (str(self), pickled_spec(self))


def register_carried(env_id: str, registry: dict[str, Any]) -> None:
    """What the parent has registered counts. If that cannot be had, this process's own does."""
    if env_id not in _carried:
        return
    try:
        spec = pickle.loads(_carried[env_id])
        if isinstance(spec, str):
            raise ConfigError(spec)
        registry[spec.id] = spec
    except Exception:  # Unpickling runs the user's code.
        if not any(is_called(known, env_id) for known in registry):
            raise
    del _carried[env_id]


def is_called(known: str, name: str | None) -> bool:
    return name in (known, known.rpartition("-v")[0])


def _self_contained(spec: Any) -> Any:
    """With the objects themselves for names in `__main__`, which is another module in a child."""
    entry_points = {}
    for field in ("entry_point", "vector_entry_point"):
        if isinstance(name := getattr(spec, field), str) and name.startswith("__main__:"):
            entry_points[field] = load_object(name, "env.id")
    return dataclasses.replace(spec, **entry_points)
