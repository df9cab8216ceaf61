"""Turning the network's actions into those of a Gymnasium space, without torch."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

import asyncrl
from asyncrl.agents.spaces.observations import Path, parts_of, structured_as

Bounds = NDArray[np.float64]

_WIDE = 1e6
_ENDLESS = 1e18
"""A bound beyond this counts as none. It is a dtype's largest value, or a solver's 1e20."""


class Actions:
    """Converts a network's action into one of any space, which may be a Dict or a Tuple.

    A network's action is one row. It has the columns of all discrete leaves, and then those of all
    Box leaves.
    """

    def __init__(self, space: spaces.Space[Any], scale_wide: bool = True) -> None:
        self.space = space
        self.leaves = {path: Leaf(part, scale_wide) for path, part in parts_of(space)}
        if not self.leaves:
            raise asyncrl.ConfigError(f"the action space {space} has nothing to choose")
        self.choices = asyncrl.Masks(space).choices
        self.is_revised = any(leaf.is_revised for leaf in self.leaves.values())
        self.columns: dict[Path, slice] = {}
        size = 0
        for path, leaf in sorted(self.leaves.items(), key=lambda item: not item[1].choices):
            self.columns[path] = slice(size, size + leaf.size)
            size += leaf.size
        self.box_size = size - len(self.choices)
        self._only = self.leaves.get(())

    def for_env(self, action: NDArray[Any]) -> Any:
        parts = [leaf.for_env(action[self.columns[path]]) for path, leaf in self.leaves.items()]
        return structured_as(self.space, iter(parts))

    def for_envs(self, actions: NDArray[Any]) -> Any:
        """An array of actions, or for a Dict or a Tuple a list of them."""
        return self._only.for_envs(actions) if self._only else list(map(self.for_env, actions))


class Leaf:
    """Converts an index for each choice, or for a Box a point near [-1, 1]."""

    def __init__(self, space: spaces.Space[Any], scale_wide: bool) -> None:
        self.space: Any = space
        self.choices = asyncrl.Masks(space).choices
        self.start: Any = 0
        self.is_revised = False
        """Whether these actions are scaled differently than with `scale_wide_actions = false`."""
        if isinstance(space, spaces.Discrete):
            self.start = int(space.start)
        elif isinstance(space, spaces.MultiDiscrete):
            self.start = space.start.ravel()
        elif isinstance(space, spaces.Box):
            self.low, self.high = (np.ravel(x).astype(np.float64) for x in (space.low, space.high))
            narrow = _narrow_range(self.low, self.high)
            low, high = _explored_range(space, self.low, self.high) if scale_wide else narrow
            self.is_revised = not np.array_equal((low, high), narrow)
            self.middle = (high + low) / 2
            self.reach = (high - low) / 2
        elif not isinstance(space, spaces.MultiBinary):
            raise asyncrl.ConfigError(
                "ppo takes Discrete, MultiDiscrete, MultiBinary or Box actions, and Dicts and "
                f"Tuples of those, not {space}"
            )
        self.size = len(self.choices) or len(self.low)
        self._single = isinstance(space, spaces.Discrete)

    def for_env(self, action: NDArray[Any]) -> Any:
        if self._single:
            return int(action.item()) + self.start
        return self.for_envs(action[None])[0, ...]

    def for_envs(self, action: NDArray[Any]) -> NDArray[Any]:
        """Like `for_env`, for a batch of actions."""
        if self._single:
            return action[:, 0] + self.start
        if self.choices:
            action = action + self.start
        else:
            action = np.minimum(np.maximum(self.middle + self.reach * action, self.low), self.high)
            action = action if self.space.dtype.kind == "f" else action.round()
        return action.astype(self.space.dtype).reshape(len(action), *self.space.shape)


def _explored_range(box: spaces.Box, low: Bounds, high: Bounds) -> tuple[Bounds, Bounds]:
    """The range that [-1, 1] maps to.

    With one bound b, it starts at b and is 2·max(1, |b|) wide.
    """
    has_low = box.bounded_below.ravel() & (low > -_ENDLESS)
    has_high = box.bounded_above.ravel() & (high < _ENDLESS)
    bound = np.select([has_low, has_high], [low, high], 0)
    width = 2 * np.maximum(1, np.abs(bound))
    return (
        np.select([has_low, has_high], [low, bound - width], -1),
        np.select([has_high, has_low], [high, bound + width], 1),
    )


def _narrow_range(low: Bounds, high: Bounds) -> tuple[Bounds, Bounds]:
    """The range with `scale_wide_actions = false`: a wide or missing bound leaves it at [-1, 1]."""
    is_narrow = (np.abs(low) < _WIDE) & (np.abs(high) < _WIDE)
    return np.where(is_narrow, low, -1), np.where(is_narrow, high, 1)
