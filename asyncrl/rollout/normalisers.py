"""Wrappers that keep running statistics, as `NormalizeObservation` and `NormalizeReward` do.

The statistics belong to one environment, and no checkpoint has them. A policy that was trained on
normalised observations would see other numbers in any new environment, so that wrapper is refused.
A policy does not see rewards, so those may be normalised in training.
"""

from collections.abc import Iterator
from typing import Any

from asyncrl.errors import ConfigError


def refuse_normalised_observations(env: Any) -> None:
    """Statistics that the factory has fixed are the same in every environment, and may stay."""
    for wrapper in _wrappers_with("obs_rms", env):
        if getattr(wrapper, "update_running_mean", True):
            raise ConfigError(
                f"the wrapper {type(wrapper).__name__} keeps statistics that are not saved with "
                "the weights, so the trained policy would fail in any new environment; remove it, "
                "and normalise in the model, as ppo does by itself; or have the factory give it "
                "fixed statistics in obs_rms, and set update_running_mean = False"
            )


def stop_normalising_rewards(env: Any) -> None:
    """For a new environment. Its wrappers then keep their first statistics, which scale by 1."""
    for wrapper in _wrappers_with("return_rms", env):
        wrapper.update_running_mean = False


def _wrappers_with(attribute: str, env: Any) -> Iterator[Any]:
    """In a vector, only the first member's wrappers count."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        own = getattr(env, "__dict__", {})  # A wrapper may pass other lookups inwards.
        if own.get(attribute) is not None:
            yield env
        members = own.get("envs")
        env = members[0] if isinstance(members, list) and members else own.get("env")
