"""Making the environment that a config names."""

import importlib
from collections.abc import Callable
from typing import Any

import gymnasium

from asyncrl.errors import ConfigError

_EXTRAS = {
    "asyncrl/Atari": ("atari", ["ale_py", "cv2", "asyncrl.envs"]),
    "asyncrl/": ("", ["asyncrl.envs"]),
    "ALE/": ("atari", ["ale_py"]),
    "MinAtar/": ("minatar", ["minatar.gym"]),
}
"""By the start of an id: the extra that it needs, and the modules that register it."""


def make_env(env_id: str | None, factory: str | None, kwargs: dict[str, Any]) -> Any:
    if factory:
        return _find_factory(factory)(**kwargs)
    env_id = _named(env_id)
    _check_id(env_id)
    try:
        return gymnasium.make(env_id, **kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        raise ConfigError(f"env.id {env_id!r}: {error}") from None
    except gymnasium.error.NameNotFound as error:
        raise ConfigError(f"env.kwargs: {error}") from None
    except TypeError as error:
        if "unexpected keyword argument" not in str(error):
            raise
        raise ConfigError(f"env.kwargs: {str(error).partition(' was raised')[0]}") from None


def make_vector(
    env_id: str | None, kwargs: dict[str, Any], count: int, make_one: Callable[[], Any]
) -> Any:
    """The environment's native vector version if it has one, or else a loop over single ones."""
    if env_id:
        _check_id(env_id)
        spec = gymnasium.registry.get(env_id.rpartition(":")[2])
        # ALE's own is preprocessed where its single environments are not; asyncrl/Atari-v0 is both.
        if spec and spec.vector_entry_point and spec.namespace != "ALE":
            return gymnasium.make_vec(spec, count, "vector_entry_point", **kwargs)
    return gymnasium.vector.SyncVectorEnv([make_one] * count)


def check(env_id: str | None, factory: str | None) -> None:
    if factory:
        _find_factory(factory)
    else:
        _check_id(_named(env_id))


def _named(env_id: str | None) -> str:
    if not env_id:
        raise ConfigError("the config names no environment; set env.id or env.factory")
    return env_id


def _find_factory(name: str) -> Callable[..., Any]:
    module, _, function = name.rpartition(":")
    if not module:
        raise ConfigError(f'env.factory must look like "module:function", not {name!r}')
    found = getattr(_import(module.removesuffix(".py"), "env.factory"), function, None)
    if not callable(found):
        raise ConfigError(f"env.factory: {module} has no function {function!r}")
    return found


def _check_id(env_id: str) -> None:
    """Import whatever registers the environment, and see that it did."""
    module, _, name = env_id.rpartition(":")
    if module:
        _import(module, "env.id")
    elif prefix := next(filter(name.startswith, _EXTRAS), None):
        extra, modules = _EXTRAS[prefix]
        for module in modules:
            imported = _import(module, "env.id", f"install asyncrl's extra [{extra}]")
        if hasattr(imported, "register_envs") and not _any_registered(prefix):
            imported.register_envs()
    if any(name in (known, known.rpartition("-v")[0]) for known in gymnasium.registry):
        return
    try:
        gymnasium.spec(name)
    except gymnasium.error.Error as error:
        raise ConfigError(f"env.id {env_id!r}: {error}") from None


def _any_registered(prefix: str) -> bool:
    return any(known.startswith(prefix) for known in gymnasium.registry)


def _import(module: str, key: str, fix: str = "install it, or put it beside the config") -> Any:
    try:
        return importlib.import_module(module)
    except (ModuleNotFoundError, TypeError) as error:
        raise ConfigError(f"{key}: cannot import {module}: {error}; {fix}") from None
