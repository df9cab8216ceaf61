"""Checking each member of a `SyncVectorEnv`, whose own errors say only that NumPy cannot stack."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from asyncrl.rollout.checks import NUMBERS, ObservationCheck, one_reward


def check_members(vector: Any) -> None:
    loop = getattr(vector, "unwrapped", None)
    if isinstance(loop, SyncVectorEnv):
        members: list[Any] = [_Member(env) for env in loop.envs]
        loop.envs = members


class _Member:
    """Wraps one member. It is not a `gymnasium.Wrapper`, which would need a `gymnasium.Env`."""

    def __init__(self, env: Any) -> None:
        space = env.observation_space
        kind = getattr(space.dtype, "kind", None)
        vars(self).update(env=env, _space=space, _check=ObservationCheck(space), _kind=kind)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.env, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("env"), name)

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        return self._fitted(observation), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if type(reward) not in NUMBERS:
            reward = one_reward(reward)
        if terminated or truncated:  # With same-step autoreset, a reset may overwrite them.
            observation = copy.deepcopy(observation)
            info = _copied(info)
        return self._fitted(observation), reward, bool(terminated), bool(truncated), info

    def _fitted(self, observation: Any) -> Any:
        if type(observation) is np.ndarray:
            if observation.shape == self._check.shapes and observation.dtype.kind == self._kind:
                return observation
        elif type(observation) is int and self._check.shapes == ():
            return observation
        if misfit := self._check.misfit(observation):
            raise ValueError(misfit)
        return _stackable(observation, self._space)


def _copied(info: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value.copy() if type(value) is np.ndarray else value for key, value in info.items()
    }


def _stackable(value: Any, space: Any) -> Any:
    """The value in its space's exact shape and dtype. Raises if the cast would change it."""
    if isinstance(space, Mapping):
        return {key: _stackable(value[key], part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_stackable(value[index], part) for index, part in enumerate(space))
    if space.shape is None:
        return value
    array = np.asarray(value).reshape(space.shape)
    if np.can_cast(array.dtype, space.dtype, "same_kind"):
        return array
    cast = array.astype(space.dtype)
    if (cast != array).any():
        raise ValueError(
            f"the observation holds {array.dtype} values from {array.min():g} to {array.max():g}, "
            f"which its space's {space.dtype} cannot; declare the space as the values are"
        )
    return cast
