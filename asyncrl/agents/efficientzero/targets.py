"""The targets of unrolled steps. Each array is (windows, steps), and step 0 is the sampled one."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncrl.agents.efficientzero.settings import Settings

Array = NDArray[Any]
LEAST_PRIORITY = 1e-6
_STALE_SHARE = 0.3  # of the run, for each step by which the horizon shrinks


def horizons_for(ages: Array, settings: Settings) -> Array:
    """How many rewards each target sums.

    Old rewards came from an old policy, so fewer of them count. Ages are in updates.
    """
    stale = np.floor(np.maximum(ages, 0) / (_STALE_SHARE * settings.total_updates))
    return np.clip(settings.td_steps - stale, 1, settings.td_steps).astype(np.int64)


def bootstrap_steps(present: Array, horizons: Array, count: int) -> Array:
    """For each of the first `count` steps, the step that it bootstraps from: at most the last."""
    return np.minimum(np.arange(count) + horizons[:, None], present.sum(1, keepdims=True) - 1)


def value_targets(rewards: Array, ends: Array, end_values: Array, gamma: float) -> Array:
    """z = Σ γⁱ·r + γᵏ·V. `end_values` must be 0 where the game has terminated."""
    starts = np.arange(ends.shape[1])
    result = gamma ** np.maximum(ends - starts, 0) * end_values
    for offset in range(int((ends - starts).max(initial=0))):
        steps = starts + offset
        result += gamma**offset * rewards.take(steps, 1, mode="clip") * (steps < ends)
    return result.astype(np.float32)


def value_prefixes(rewards: Array, horizon: int) -> Array:
    """The undiscounted sum of the rewards since the last reset, which comes every `horizon`."""
    parts = np.split(rewards, range(horizon, rewards.shape[1], horizon), axis=1)
    return np.concatenate([part.cumsum(1) for part in parts], 1)
