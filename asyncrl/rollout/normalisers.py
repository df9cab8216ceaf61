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
    """Have the environment pay the rewards that go into its innermost normaliser.

    Wrappers outside that one, such as a clip, are meant for normalised rewards, and are passed too.
    """
    normalisers = list(_wrappers_with("return_rms", env))
    inner = getattr(normalisers[-1], "env", None) if normalisers else None
    if inner is None or callable(getattr(env, "observation_space", None)):  # several agents
        return
    rewards = []
    inner_step, outer_step = inner.step, env.step

    def noting(action: Any) -> Any:
        outcome = inner_step(action)
        rewards.append(outcome[1])
        return outcome

    def step(action: Any) -> Any:
        rewards.clear()
        observation, _, *rest = outer_step(action)
        return observation, sum(rewards), *rest

    inner.step, env.step = noting, step


def _wrappers_with(attribute: str, env: Any) -> Iterator[Any]:
    """Outermost first, through any attribute that holds an environment, or a list of them."""
    envs = [env]
    for outer in envs:  # The list grows meanwhile.
        own = getattr(outer, "__dict__", {})  # A wrapper may pass other lookups inwards.
        if own.get(attribute) is not None:
            yield outer
        for value in own.values():
            inner = value[0] if isinstance(value, list | tuple) and value else value
            is_env = hasattr(type(inner), "step") and hasattr(type(inner), "reset")
            if is_env and not any(inner is one for one in envs):
                envs.append(inner)
