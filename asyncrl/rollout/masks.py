"""Masks of legal actions: finding one where the environment keeps it, and checking it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import NoneType
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from numpy.typing import NDArray

from asyncrl.errors import ConfigError

MASK = "action_mask"
_METHOD = "action_masks"


def mask_in(observation: Any, info: Any) -> Any:
    """The mask in the observation or in the info, or None."""
    if isinstance(observation, dict) and MASK in observation:
        return observation[MASK]
    return info.get(MASK) if isinstance(info, dict) else None


def batched_mask_space(observation_space: Any, count: int) -> spaces.Space[Any] | None:
    """The space of the masks in a vector's observations, if the members' space declares one."""
    if isinstance(observation_space, spaces.Dict) and MASK in observation_space.spaces:
        return batch_space(observation_space[MASK], count)
    return None


def members_masks_in(
    observations: Any, info: Any, count: int, space: spaces.Space[Any] | None
) -> list[Any] | None:
    """A vector environment's masks, as a list with a mask or None for each member.

    `space` is the `batched_mask_space`. Only that tells a tuple of members from a tuple of parts.
    """
    masks = mask_in(observations, None)
    if masks is not None:
        return list(by_member(masks, count) if space is None else iterate(space, masks))
    masks = mask_in(None, info)
    if masks is None:
        return None
    pairs = zip(by_member(masks, count), info.get(f"_{MASK}", [True] * count), strict=True)
    return [mask if is_given else None for mask, is_given in pairs]


def by_member(batch: Any, count: int) -> Any:
    """Take a vector's batch apart. A tuple or a dict has one batch for each of its parts."""
    if batch is None:
        return [None] * count
    if isinstance(batch, tuple):
        return list(zip(*(by_member(part, count) for part in batch), strict=True))
    if not isinstance(batch, Mapping):
        return batch
    members: list[dict[Any, Any]] = [{} for _ in range(count)]
    for key in batch.keys() - {f"_{key}" for key in batch}:  # Those say which members gave it.
        given = batch.get(f"_{key}", [True] * count)
        for member, value, is_given in zip(
            members, by_member(batch[key], count), given, strict=True
        ):
            member[key] = value if is_given else None
    return members


def mask_method(env: Any) -> Callable[[], Any] | None:
    """The environment's `action_masks`, from under any wrappers, or None.

    For a vector environment, the function returns a mask for each member.
    """
    if (owner := _owner_of_masks(env)) is not None:
        return functools.partial(_masks_of, owner)
    inner = getattr(env, "unwrapped", None)
    if isinstance(members := getattr(inner, "envs", None), list):
        owners = [owner for owner in map(_owner_of_masks, members) if owner is not None]
        return (lambda: list(map(_masks_of, owners))) if owners else None
    # An `AsyncVectorEnv` loses its processes if it calls what they lack, so it asks them first.
    if hasattr(inner, "parent_pipes") and all(env.unwrapped.call("has_wrapper_attr", _METHOD)):
        return lambda: list(env.unwrapped.call(_METHOD))
    return None


def mask_of_agent(masks: Any, agent: Any, action_space: Any) -> Any:
    """One agent's mask, from the result of `action_masks`, which may be a dict by agent."""
    if agent is None or not isinstance(masks, Mapping):
        return masks
    is_by_part = isinstance(action_space, Mapping) and masks.keys() <= action_space.keys()
    return masks if is_by_part else masks.get(agent)


def _masks_of(owner: Any) -> Any:
    """`action_masks` may be a method, a property or a plain attribute."""
    found = getattr(owner, _METHOD)
    return found() if callable(found) else found


def _owner_of_masks(env: Any) -> Any:
    """The outermost wrapper or environment that has `action_masks`, or None."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        if getattr(env, _METHOD, None) is not None:
            return env
        own = getattr(env, "__dict__", {})
        env = own.get("env", own.get("aec_env", getattr(env, "unwrapped", None)))
    return None


Flags = NDArray[np.bool]

OR_NO_MASKS = "or turn masks off, in ppo and dqn with settings.masks = false"


class Masks:
    """Checks and stacks the masks of one action space.

    An action has one or more discrete *choices*. A mask has a flag for each value of the first
    choice, then for each value of the second, and so on. A Dict's choices are in the order of its
    sorted keys.
    """

    def __init__(self, action_space: spaces.Space[Any]) -> None:
        self.choices = _choices_of(action_space)
        """How many values each discrete component of an action has. Empty for a Box."""
        self.width = sum(self.choices)
        self._space = action_space
        self._firsts = np.cumsum([0, *self.choices[:-1]])

    def stack(self, masks: Sequence[Any], are_last: bool = False) -> Flags | None:
        """The masks as a new array of (rows, width), or None if all of them are None.

        No action follows an episode's last observation, so masks that `are_last` may allow none.
        """
        if set(map(type, masks)) <= {NoneType}:
            return None
        values = np.array([flattened(mask, self._space, self.width) for mask in masks])
        flags = values.astype(bool)
        if values.dtype.kind != "b" and (wrong := (flags != values).any(1)).any():
            raise ConfigError(
                "an action mask has 1 for a legal action and 0 for others, not "
                f"{values[wrong][0]!r:.200}; correct it, {OR_NO_MASKS}"
            )
        has_a_value = np.logical_or.reduceat(flags, self._firsts, axis=1)
        if has_a_value.all():
            return flags
        has_a_choice = has_a_value.any(1)
        if not (are_last or has_a_choice.all()):
            raise ConfigError(
                "the action mask leaves no action legal, and the episode has not ended; "
                f"end it there, add an action that passes, {OR_NO_MASKS}"
            )
        flags[:, self._firsts] |= ~has_a_value  # as in Gymnasium, for a choice that is not in use
        flags[~has_a_choice] = True
        return flags


def flattened(mask: Any, space: Any, width: int) -> NDArray[Any]:
    """A mask in any of its forms as `width` values. None allows everything."""
    if mask is None:
        return np.ones(width, bool)
    if isinstance(space, spaces.Dict | spaces.Tuple) and not _is_flat(mask):
        parts = [(one, part, sum(_choices_of(part))) for one, part in _by_part(mask, space)]
        return np.concatenate([flattened(*part) for part in parts if part[2]])
    values = as_array(mask)
    is_by_bit = isinstance(space, spaces.MultiBinary) and 2 * values.size == width
    # Gymnasium's form has an int8 for each bit: 0 or 1 if it is fixed, and 2 if it is free.
    if is_by_bit and values.dtype == np.int8 and np.isin(values, (0, 1, 2)).all():
        return np.stack([values.ravel() != 1, values.ravel() != 0], 1).ravel()
    if values.size != width or not width:
        raise ConfigError(
            f"the action mask has shape {values.shape}, and {space} needs ({width},); "
            f"correct it, {OR_NO_MASKS}"
        )
    return values.ravel()


def _is_flat(mask: Any) -> bool:
    if isinstance(mask, tuple | list):
        return all(map(np.isscalar, mask))
    return isinstance(mask, np.ndarray) and mask.ndim == 1 and mask.dtype != object


def _by_part(mask: Any, space: Any) -> list[tuple[Any, Any]]:
    """Each part's mask, with the part's space. A Box's may be left out."""
    parts = _parts_of(space)
    if isinstance(space, spaces.Dict):
        if isinstance(mask, Mapping) and mask.keys() <= parts.keys():
            return [(mask.get(key), part) for key, part in parts.items()]
    elif isinstance(mask, tuple | list | np.ndarray):
        for masked in list(parts.values()), list(filter(_choices_of, parts.values())):
            if len(mask) == len(masked):
                return list(zip(mask, masked, strict=True))
    raise ConfigError(
        f"the action mask {mask!r:.200} lacks the structure of {space}; correct it, {OR_NO_MASKS}"
    )


def _parts_of(space: Any) -> dict[Any, Any]:
    if isinstance(space, spaces.Dict):
        return {key: space[key] for key in sorted(space.spaces, key=str)}
    return dict(enumerate(space.spaces))


def as_array(mask: Any) -> NDArray[Any]:
    """A mask as one array. Tuples, which have an array for each choice, are joined."""
    if type(mask) is np.ndarray:
        return mask
    has_parts = isinstance(mask, tuple | list) and len(mask) > 0 and not np.isscalar(mask[0])
    return np.concatenate(list(map(as_array, mask)), axis=None) if has_parts else np.asarray(mask)


def _choices_of(space: spaces.Space[Any]) -> list[int]:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [count for part in _parts_of(space).values() for count in _choices_of(part)]
    return []
