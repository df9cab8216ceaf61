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
"""Pickled specs by id. If a spec could not be pickled, this has the reason in its place."""


def pickled_spec(env_id: str | None) -> bytes | None:
    """The id's spec, pickled, or None if this program does not know the id."""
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
    """In the child: keep the spec for `register_carried`."""
    if pickled:
        _carried[env_id] = pickled
    return env_id


def for_its_process(table: EnvTable) -> EnvTable:
    """A copy of the table that carries its id's spec when it is pickled for a child process."""
    return dataclasses.replace(table, id=table.id and _CarriedId(table.id))


class _CarriedId(str):
    """An id that is pickled together with its spec. Unpickling it calls `carry`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return carry, (str(self), pickled_spec(self))


def register_carried(env_id: str, registry: dict[str, Any]) -> None:
    """Register the parent's spec. If it cannot be unpickled, this process's own spec will do."""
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
    """Replace names in `__main__` with the objects, since a child has another `__main__`."""
    entry_points = {}
    for field in ("entry_point", "vector_entry_point"):
        if isinstance(name := getattr(spec, field), str) and name.startswith("__main__:"):
            entry_points[field] = load_object(name, "env.id")
    return dataclasses.replace(spec, **entry_points)
