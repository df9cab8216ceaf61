"""Masks of legal actions, from any of their usual forms into one that is checked."""

from collections.abc import Sequence
from types import NoneType
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from asyncrl.errors import ConfigError

Flags = NDArray[np.bool]

OR_NO_MASKS = "or turn masks off, in ppo and dqn with settings.masks = false"


class Masks:
    """A mask has a flag for each value of each of an action's choices, choice by choice."""

    def __init__(self, action_space: spaces.Space[Any]) -> None:
        self.choices = _choices_of(action_space)
        """How many values each discrete component of an action has. Empty for a Box."""
        self.width = sum(self.choices)
        self._space = action_space
        self._firsts = np.cumsum([0, *self.choices[:-1]])

    def stack(self, masks: Sequence[Any], are_last: bool = False) -> Flags | None:
        """As a new array of (rows, width), or None if each of them is None.

        Nothing is done at an episode's last step, so all may be illegal in those that `are_last`.
        """
        if set(map(type, masks)) <= {NoneType}:
            return None
        everything = np.ones(self.width, bool)
        values = np.array([everything if mask is None else self._flat(mask) for mask in masks])
        flags = values.astype(bool)
        if values.dtype.kind != "b" and (wrong := (flags != values).any(1)).any():
            raise ConfigError(
                "an action mask has 1 for a legal action and 0 for others, not "
                f"{values[wrong][0]!r:.200}; correct it, {OR_NO_MASKS}"
            )
        has_a_choice = np.logical_or.reduceat(flags, self._firsts, axis=1).all(1)
        if not (are_last or has_a_choice.all()):
            raise ConfigError(
                "the action mask leaves no action legal, and the episode has not ended; "
                f"end it there, add an action that passes, {OR_NO_MASKS}"
            )
        flags[~has_a_choice] = True
        return flags

    def _flat(self, mask: Any) -> NDArray[Any]:
        values = as_array(mask)
        if values.size != self.width or not self.width:
            raise ConfigError(
                f"the action mask has shape {values.shape}, and {self._space} needs "
                f"({self.width},); correct it, {OR_NO_MASKS}"
            )
        return values.ravel()


def as_array(mask: Any) -> NDArray[Any]:
    """A tuple with an array for each choice is joined."""
    if type(mask) is np.ndarray:
        return mask
    has_parts = isinstance(mask, tuple | list) and len(mask) > 0 and np.ndim(mask[0]) > 0
    return np.concatenate(mask, axis=None) if has_parts else np.asarray(mask)


def _choices_of(space: spaces.Space[Any]) -> list[int]:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, spaces.MultiBinary):
        return [2] * int(np.prod(space.shape))
    return []
