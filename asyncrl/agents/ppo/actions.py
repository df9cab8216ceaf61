"""Between the network's actions and those of a Gymnasium space, without torch."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

import asyncrl


class Actions:
    """The network gives a vector: an index for each choice, or for a Box a point near [-1, 1]."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space: Any = space
        self.choices: list[int] = []
        """How many values each discrete component has. Empty for a Box."""
        if isinstance(space, spaces.Discrete):
            self.choices, self.start = [int(space.n)], int(space.start)
        elif isinstance(space, spaces.MultiDiscrete):
            self.choices, self.start = space.nvec.ravel().tolist(), space.start.ravel()  # type: ignore[assignment]
        elif isinstance(space, spaces.MultiBinary):
            self.choices, self.start = [2] * int(np.prod(space.shape)), 0
        elif isinstance(space, spaces.Box):
            self.low, self.high = (np.ravel(x).astype(np.float64) for x in (space.low, space.high))
            bounded = (np.abs(self.low) < 1e6) & (np.abs(self.high) < 1e6)
            low, high = np.where(bounded, self.low, -1), np.where(bounded, self.high, 1)
            self.middle, self.reach = (high + low) / 2, (high - low) / 2
        else:
            raise asyncrl.ConfigError(
                f"ppo takes Discrete, MultiDiscrete, MultiBinary or Box actions, not {space}"
            )
        self.size = len(self.choices) or len(self.low)
        self._single = isinstance(space, spaces.Discrete)

    def for_env(self, action: NDArray[Any]) -> Any:
        if self._single:
            return action.item() + self.start
        return self.for_envs(action[None])[0, ...]

    def for_envs(self, action: NDArray[Any]) -> NDArray[Any]:
        """The same, with a leading axis."""
        if self.choices:
            action = action + self.start
        else:
            action = np.minimum(np.maximum(self.middle + self.reach * action, self.low), self.high)
            action = action if self.space.dtype.kind == "f" else action.round()
        return action.astype(self.space.dtype).reshape(len(action), *self.space.shape)

    def split(self, actions: Any, calls: list[Any]) -> list[Any]:
        """The `split` of a method whose callers pass its results to the environment."""
        return [self.for_env(action) for action in np.asarray(actions)]
