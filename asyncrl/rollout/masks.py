"""Finding the mask of legal actions, in the three places where environments keep one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

MASK = "action_mask"
_METHOD = "action_masks"


def mask_in(observation: Any, info: Any) -> Any:
    """None if neither has one."""
    if isinstance(observation, dict) and MASK in observation:
        return observation[MASK]
    return info.get(MASK) if isinstance(info, dict) else None


def members_masks_in(observations: Any, info: Any, count: int) -> list[Any] | None:
    """For a vector environment. A member that has given none has None."""
    masks = mask_in(observations, info)
    if masks is None:
        return None
    is_from_info = mask_in(observations, None) is None
    given = info.get(f"_{MASK}", [True] * count) if is_from_info else [True] * count
    if isinstance(masks, tuple):  # one batch for each part of a MultiDiscrete
        masks = list(zip(*masks, strict=True))
    return [mask if is_given else None for mask, is_given in zip(masks, given, strict=True)]


def mask_method(env: Any) -> Callable[[], Any] | None:
    """Its `action_masks`, from under any wrappers. A vector's gives a mask for each member."""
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


def mask_of_agent(masks: Any, agent: Any) -> Any:
    """From the result of `action_masks`, which is by agent where several act at once."""
    return masks.get(agent) if isinstance(masks, Mapping) else masks


def _masks_of(owner: Any) -> Any:
    """It may be a property or a plain attribute too."""
    found = getattr(owner, _METHOD)
    return found() if callable(found) else found


def _owner_of_masks(env: Any) -> Any:
    """The outermost layer that has them, or None."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        if getattr(env, _METHOD, None) is not None:
            return env
        own = getattr(env, "__dict__", {})
        env = own.get("env", own.get("aec_env", getattr(env, "unwrapped", None)))
    return None
