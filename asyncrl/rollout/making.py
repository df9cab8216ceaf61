"""Making the environment that a config names."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from asyncrl.config.arguments import fresh
from asyncrl.config.objects import import_module, load_object
from asyncrl.config.tables import plain_value
from asyncrl.errors import ConfigError
from asyncrl.rollout.masks import by_member
from asyncrl.rollout.normalisers import refuse_normalised_observations
from asyncrl.rollout.registered import is_called, register_carried

_EXTRAS = {
    "asyncrl/Atari": ("atari", ["ale_py", "cv2", "asyncrl.envs"]),
    "asyncrl/": ("", ["asyncrl.envs"]),
    "ALE/": ("atari", ["ale_py"]),
    "MinAtar/": ("minatar", ["minatar.gym"]),
}
"""By the prefix of an id: the extra that it needs, and the modules that register it."""
_NUMBERS = int, float, np.number, np.bool, np.ndarray


def make_env(env_id: str | None, factory: str | None, kwargs: dict[str, Any]) -> Any:
    if factory:
        env = load_object(factory, "env.factory")(**fresh(kwargs))
    else:
        env = _make_registered(_named(env_id), _for_gymnasium(kwargs))
    refuse_normalised_observations(env)
    return env


def _for_gymnasium(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Gymnasium's own argument must be Python's `int`, and a sweep may give NumPy's."""
    own = {name: plain_value(kwargs[name]) for name in kwargs.keys() & {"max_episode_steps"}}
    return fresh(kwargs) | own


def _make_registered(env_id: str, kwargs: dict[str, Any]) -> Any:
    _check_id(env_id)
    try:
        return gymnasium.make(str(env_id), **kwargs)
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
            return gymnasium.make_vec(spec, count, "vector_entry_point", **_for_gymnasium(kwargs))
    return _Members([make_one] * count)


class _Members(gymnasium.vector.SyncVectorEnv):
    """Gymnasium makes each column of an info from the first member's value, and casts the others'.

    Here a column grows to hold what comes. An int's column becomes one of floats, and values of
    different shapes, such as the masks of each member's own candidates, are kept as objects.
    """

    def _add_info(
        self, vector_infos: dict[str, Any], env_info: dict[str, Any], env_num: int
    ) -> dict[str, Any]:
        for_gymnasium = {}
        for key, value in env_info.items():
            column = vector_infos.get(key)
            if column is None or (isinstance(column, dict) and isinstance(value, dict)):
                for_gymnasium[key] = value
                continue
            if isinstance(column, dict):
                column = np.fromiter(by_member(column, self.num_envs), object)
            column = vector_infos[key] = _able_to_hold(value, column)
            column[env_num] = value
            vector_infos[f"_{key}"][env_num] = True
        return super()._add_info(vector_infos, for_gymnasium, env_num)


def _able_to_hold(value: Any, column: NDArray[Any]) -> NDArray[Any]:
    row = np.asarray(value) if isinstance(value, _NUMBERS) else None
    if row is not None and row.shape == column.shape[1:]:
        if row.dtype == column.dtype:
            return column
        if row.dtype.kind in "biuf" and column.dtype.kind in "biuf":
            return column.astype(np.result_type(column, row))
    is_of_objects = column.dtype == object and column.ndim == 1
    return column if is_of_objects else np.fromiter(column, object)


def check(env_id: str | None, factory: str | None) -> None:
    if factory:
        load_object(factory, "env.factory")
    else:
        _check_id(_named(env_id))


def _named(env_id: str | None) -> str:
    if not env_id:
        raise ConfigError("the config names no environment; set env.id or env.factory")
    return env_id


def _check_id(env_id: str) -> None:
    """Import whatever registers the environment, and check that the id is then known."""
    module, _, name = env_id.rpartition(":")
    if module:
        import_module(module, "env.id")
    elif prefix := next(filter(name.startswith, _EXTRAS), None):
        extra, modules = _EXTRAS[prefix]
        for module in modules:
            imported = import_module(module, "env.id", f"install asyncrl's extra [{extra}]")
        if hasattr(imported, "register_envs") and not _any_registered(prefix):
            imported.register_envs()
    register_carried(env_id, gymnasium.registry)
    if any(is_called(known, name) for known in gymnasium.registry):
        return
    try:
        gymnasium.spec(name)
    except gymnasium.error.Error as error:
        raise ConfigError(f"env.id {env_id!r}: {error}") from None


def _any_registered(prefix: str) -> bool:
    return any(known.startswith(prefix) for known in gymnasium.registry)
