"""The script for a vector environment, in each of Gymnasium's autoreset modes."""

import copy
import dataclasses
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from asyncrl.errors import ConfigError
from asyncrl.rollout.masks import OR_NO_MASKS, Flags, mask_in
from asyncrl.rollout.seats.columns import FIXED, Numbers
from asyncrl.rollout.seats.scripts import ACTIONS, Script, asked_masks
from asyncrl.rollout.seats.teams import Receiver, Seating
from asyncrl.rollout.survey import Seat
from asyncrl.rollout.vector import VectorEnvironment


@dataclasses.dataclass
class _VectorRows:
    """What a vector has returned from a step or a reset. Each field has a row for each member."""

    observations: Any
    masks: list[Any] | None
    info: list[Any]
    """The values of the `info` keys that the agent asked for."""


class VectorScript:
    def __init__(
        self, env: VectorEnvironment, index: int, seating: Seating, resume: Receiver
    ) -> None:
        self._env = env
        self._resume = resume
        self._mode = env.autoreset_mode()
        self._count = env.config.env.vector or 0
        self._everyone = np.arange(self._count)
        self._seats = index * self._count + self._everyone
        spaces = map(env.attribute, ["single_observation_space", "single_action_space"])
        self._team = seating.team_for(None, Seat(*spaces))
        self._actions: Any = None
        """Each member's last action."""

    def play(self) -> Script:
        env, team = self._env, self._team
        shown = yield from self._read(*env.finish_reset((yield env.start_reset())))
        first = np.ones(self._count, bool)
        acting = self._everyone
        actions: Any = None
        while True:
            if len(acting):
                given = shown.observations, shown.masks, shown.info
                team.offer_block(acting, self._seats, first, *given, self._resume)
                actions = self._for_everyone(acting, (yield ACTIONS))
            outcome = env.finish_step((yield env.start_step(actions)))
            observations, rewards, terminated, truncated, info = outcome
            ended = terminated | truncated
            reached = shown = yield from self._read(observations, info)
            any_ended = ended.any()
            if any_ended and self._mode == "SameStep":
                reached = self._finals(shown, info, ended, cut=truncated & ~terminated)
            elif any_ended and self._mode == "Disabled":
                reached = copy.deepcopy(shown)
                shown = yield from self._reset(ended, reached)
            team.complete_block(acting, self._seats, rewards, terminated, truncated, *reached.info)
            if any_ended:
                self._end(np.flatnonzero(ended), reached)
            if self._mode == "NextStep":  # A member that has ended sits one step out.
                first = np.ones(self._count, bool)
                first[acting] = False
                acting = np.flatnonzero(~ended)
            else:
                first = ended

    def _for_everyone(self, acting: Numbers, given: Any) -> Any:
        """One batch of actions for all members.

        A member that only resets ignores its old action.
        """
        space = self._team.spaces.action_space
        if not isinstance(space, FIXED):
            self._actions = (self._actions or {}) | dict(zip(acting.tolist(), given, strict=True))
            empty: Any = create_empty_array(space, self._count)
            return concatenate(space, self._actions.values(), empty)
        if len(acting) == self._count:
            self._actions = np.array(given)
        else:
            self._actions[acting] = given
        return self._actions.copy()

    def _read(self, observations: Any, info: Any) -> Script:
        masks = None
        if self._team.wants_masks:
            masks = self._env.mask_in(observations, info)
            if masks is None:
                masks = yield from asked_masks(self._env)
        if masks is not None and len(masks) != self._count:
            raise ConfigError(
                f"the action masks have shape {np.shape(masks)}, and {self._count} environments "
                f"need a row each; correct them, {OR_NO_MASKS}"
            )
        return _VectorRows(observations, masks, self._team.read_block(info, self._count))

    def _reset(self, chosen: Flags, before: _VectorRows) -> Script:
        """Reset the chosen members. The others keep their masks and info from `before`."""
        result = yield self._env.start_reset(options={"reset_mask": chosen})
        shown = yield from self._read(*self._env.finish_reset(result))
        return self._either(chosen, shown, before, shown.observations)

    def _finals(self, shown: _VectorRows, info: Any, ended: Flags, cut: Flags) -> _VectorRows:
        """After a same-step autoreset: what the ended members saw last, before they were reset."""
        finals = info.get("final_obs", info.get("final_observation"))
        if finals is None and cut.any():
            raise ConfigError(
                "the environment has same-step autoreset, and truncated an episode without "
                'info["final_obs"], which a learner bootstraps from; add it, or use next-step '
                "autoreset"
            )
        observations = shown.observations if finals is None else finals
        final_info = info.get("final_info")
        masks = None
        if self._team.wants_masks:
            masks = self._env.mask_in(observations, final_info)
            if masks is None and _is_by_member(observations):
                masks = [mask_in(observation, None) for observation in observations]
        final = _VectorRows(observations, masks, self._team.read_block(final_info, self._count))
        return self._either(ended, final, shown, observations)

    def _end(self, members: Numbers, last: _VectorRows) -> None:
        if not _is_by_member(last.observations):
            self._team.end_block(members, last.observations, last.masks)
            return
        for member in members.tolist():
            mask = None if last.masks is None else last.masks[member]
            self._team.end(last.observations[member], mask)

    def _either(
        self, chosen: Flags, one: _VectorRows, other: _VectorRows, observations: Any
    ) -> _VectorRows:
        """The masks and the info of `one` for the chosen members, and of `other` for the rest."""
        masks = None
        if one.masks is not None or other.masks is not None:
            sources = [one.masks if is_chosen else other.masks for is_chosen in chosen]
            masks = [None if own is None else own[member] for member, own in enumerate(sources)]
        info = [np.where(chosen, *pair) for pair in zip(one.info, other.info, strict=True)]
        return _VectorRows(observations, masks, info)


def _is_by_member(observations: Any) -> bool:
    """Whether final observations are an array of objects, as in Gymnasium, and not a batch."""
    return isinstance(observations, np.ndarray) and observations.dtype == object
