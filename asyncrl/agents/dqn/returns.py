"""n-step returns, for the actors' priorities and the learner's targets alike."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
LEAST_PRIORITY = 1e-6


def n_step(steps: dict[str, Array], mask: Array, gamma: float) -> tuple[Array, Array, Array]:
    """Each row is a window of a step and the n after it. `mask` is False past the unroll's end.

    Returns the discounted sum of the rewards, the index in the window to bootstrap from, and the
    discount of that value, which is 0 if the episode has terminated.
    """
    horizons = mask[:, 1:].sum(1)
    times = np.zeros(mask.shape, np.float32)  # from the window's first step
    times[:, 1:] = steps["elapsed"][:, :-1] if "elapsed" in steps else 1
    discounts = gamma ** times.cumsum(1)
    sums = (steps["reward"] * discounts)[:, :-1].sum(1, where=mask[:, 1:])
    return sums, horizons, (discounts * steps["alive"])[np.arange(len(mask)), horizons]


def reward_unit(largest: float) -> float:
    """The reward that a value of 1 stands for, given the size of the largest reward so far.

    Rewards that are all small would be lost in the noise of the network's updates, and the network
    would take long to reach the values of large ones. So the largest is from 1 to 10 units.
    """
    return min(largest, max(1.0, largest / 10)) or 1.0
