"""Wrappers that keep running statistics, as `NormalizeObservation` and `NormalizeReward` do.

The statistics belong to one environment, and a new environment starts without any. A trained policy
would see differently scaled numbers there. So an evaluation borrows the statistics of a training
environment.
"""

import copy
from collections.abc import Iterator
from typing import Any, TypeAlias

Statistics: TypeAlias = list[tuple[str, Any]]
"""Each wrapper's attribute and its value, from the outermost wrapper in."""

_ATTRIBUTES = ("obs_rms", "return_rms")


def names_of(env: Any) -> list[str]:
    return [type(wrapper).__name__ for wrapper, _ in _normalisers(env)]


def statistics_of(env: Any) -> Statistics:
    return [(name, copy.deepcopy(getattr(wrapper, name))) for wrapper, name in _normalisers(env)]


def freeze(env: Any, statistics: Statistics) -> bool:
    """Set the wrappers' statistics, and stop their updates.

    False if the wrappers differ in kind.
    """
    normalisers = list(_normalisers(env))
    if [name for _, name in normalisers] != [name for name, _ in statistics]:
        return False
    for (wrapper, name), (_, value) in zip(normalisers, statistics, strict=True):
        setattr(wrapper, name, value)
        wrapper.update_running_mean = False
    return True


def _normalisers(env: Any) -> Iterator[tuple[Any, str]]:
    """Each normalising wrapper with its attribute. In a vector, only the first member's count."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        own = getattr(env, "__dict__", {})  # A wrapper may pass other lookups inwards.
        yield from ((env, name) for name in _ATTRIBUTES if own.get(name) is not None)
        members = own.get("envs")
        env = members[0] if isinstance(members, list) and members else own.get("env")
