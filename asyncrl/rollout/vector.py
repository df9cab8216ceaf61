"""An actor's vector environment, for `env.vector`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from asyncrl.errors import ConfigError
from asyncrl.rollout.checks import LARGEST_REWARD, one_each
from asyncrl.rollout.environment import Environment, Outcome
from asyncrl.rollout.failures import warn_once
from asyncrl.rollout.hosting.hosts import Host
from asyncrl.rollout.masks import batched_mask_space, members_masks_in

_MODES = ("NextStep", "SameStep", "Disabled")


class VectorEnvironment(Environment):
    """Members are reset as `metadata["autoreset_mode"]` says, by default by the next `step`.

    A step that only resets a member makes no transition, and is not counted.
    """

    _has_shown_mode = False

    def attribute(self, name: str) -> Any:
        self._has_shown_mode |= name == "metadata"
        return super().attribute(name)

    def autoreset_mode(self) -> str:
        """One of "NextStep", "SameStep" and "Disabled"."""
        self._has_shown_mode = True
        return self._mode

    def _adopt(self, host: Host) -> None:
        mode = "NextStep"
        with contextlib.suppress(AttributeError, KeyError):
            mode = host.attribute("metadata")["autoreset_mode"]
        mode = getattr(mode, "value", mode)
        if mode not in _MODES:
            raise ConfigError(f'metadata["autoreset_mode"] must be one of {_MODES}, not {mode!r}')
        self._mode: str = mode
        self._resets_on_next_step = mode == "NextStep"
        self._returns = np.zeros(self.config.env.vector or 0)
        self._resetting = np.zeros(0, int)
        """The members that the next step only resets."""
        super()._adopt(host)
        space = self.declared("single_observation_space")
        self._mask_space = batched_mask_space(space, len(self._returns))

    def _observation_space(self) -> tuple[Any, tuple[int, ...]]:
        return self.declared("single_observation_space"), self._returns.shape

    def mask_in(self, observation: Any, info: Any) -> Any:
        return members_masks_in(observation, info, len(self._returns), self._mask_space)

    def _begin(self, options: Any) -> None:
        everyone = np.ones(len(self._returns), bool)
        mask = options.get("reset_mask", everyone) if isinstance(options, dict) else everyone
        self._returns[mask] = 0
        self._resetting = self._resetting[~mask[self._resetting]]

    def finish_step(self, outcome: Outcome) -> Outcome:
        observation, reward, terminated, truncated, info = outcome
        self._check(observation)
        count = len(self._returns)
        if not _is_plain(reward, terminated, truncated, count):
            reward = one_each("reward", reward, count, float)
            terminated = one_each("terminated flags", terminated, count, bool)
            truncated = one_each("truncated flags", truncated, count, bool)
            outcome = observation, reward, terminated, truncated, info
        self._returns += reward
        sizes = np.abs(self._returns)
        if not sizes.max() < LARGEST_REWARD:
            raise ValueError(f"a reward is {reward[~(sizes < LARGEST_REWARD)][:1]}")
        has_ended = terminated | truncated
        (ended,) = has_ended.nonzero()
        self.tally.steps += count - len(self._resetting)
        if self._resets_on_next_step:
            self._resetting = ended
        if len(ended):
            self._check_mode(info)
            self._count_episodes(self._returns[ended].tolist(), info, has_ended)
            if keys := self.config.env.metrics:
                self._add_metrics(_last_info(info, member, keys) for member in ended)
            self._returns[ended] = 0
        return outcome

    def _check_mode(self, info: Any) -> None:
        has_reset = isinstance(info, dict) and ("final_obs" in info or "final_observation" in info)
        if has_reset and self._resets_on_next_step:
            raise ConfigError(
                "the environment gives a final observation in its info, so it resets on the step "
                'that ends an episode; set its metadata["autoreset_mode"] to SAME_STEP'
            )
        if not (self._resets_on_next_step or self._has_shown_mode):
            warn_once(
                "the vector environment does not reset a member on the step after its end",
                'the agent must follow actor.env.metadata["autoreset_mode"], and has not read it',
            )


def _last_info(info: Any, member: int, keys: list[str]) -> Any:
    """A member's share of a vector's info. A flag under "_key" says whether it has that key."""
    if not isinstance(info, Mapping):  # such as a list of each member's
        info = info[member]
        return info.get("final_info", info)
    if "final_info" in info:
        return _last_info(info["final_info"], member, keys)
    has = [
        key for key in keys if key in info and (f"_{key}" not in info or info[f"_{key}"][member])
    ]
    return {key: info[key][member] for key in has}


def _is_plain(reward: Any, terminated: Any, truncated: Any, count: int) -> bool:
    are_arrays = type(reward) is type(terminated) is type(truncated) is np.ndarray
    return (
        are_arrays
        and reward.shape == terminated.shape == truncated.shape == (count,)
        and terminated.dtype.kind == truncated.dtype.kind == "b"
    )
