"""How each kind of environment is played for `Seats`: a single one, a vector, and PettingZoo's.

A *script* is a generator that plays one environment, and adds its rows to their teams. It yields
where ordinary code would await. To step, it yields the result of `env.start_step`, and is sent the
outcome. To wait for the agent, it yields `ACTIONS`, and is sent the action.

A script makes all of a step's calls before it adds any of that step's rows. So an environment that
fails never leaves half a step behind.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Generator
from typing import Any

import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from asyncrl.errors import ConfigError
from asyncrl.rollout.checks import ObservationCheck
from asyncrl.rollout.environment import TEAM_RETURN, Environment
from asyncrl.rollout.masks import OR_NO_MASKS, Flags, mask_in, mask_of_agent
from asyncrl.rollout.multi_agent import REMEMBERED_AGENTS, ByAgent, Leavers, Outcomes
from asyncrl.rollout.seats.columns import FIXED, Numbers
from asyncrl.rollout.seats.lanes import Lane, Stepped
from asyncrl.rollout.seats.late_rewards import SPARE_SEATS, too_late
from asyncrl.rollout.seats.teams import Receiver, Seating, Team, TeamOf
from asyncrl.rollout.survey import Seat, space_of_state
from asyncrl.rollout.vector import VectorEnvironment

Script = Generator[Any, Any, Any]
ACTIONS = object()


def script_for(env: Environment, index: int, seating: Seating, resume: Receiver) -> Script:
    """`index` is the position of the environment's actor in the list that `Seats` was given."""
    if isinstance(env, VectorEnvironment):
        return _Vector(env, index, seating, resume).play()
    if env.multi_agent:
        return _Game(env, seating, resume).play()
    return _play_single(env, index, seating, resume)


def _asked_masks(env: Environment) -> Script:
    """The result of the method `action_masks`, or None."""
    if not env.may_have_mask_method:
        return None
    return env.finish_masks((yield env.start_masks()))


def _play_single(env: Environment, seat: int, seating: Seating, resume: Receiver) -> Script:
    spaces = Seat(env.declared("observation_space"), env.declared("action_space"))
    team = seating.team_for(None, spaces)
    lane = Lane(env, seat, resume)
    receiver: Any = resume
    if env.config.env.mode == "inline" and team.has_plain_rows:
        receiver = lane
        team.has_lanes = True
    while True:
        observation, info = env.finish_reset((yield env.start_reset()))
        is_first = True
        reward = 0.0
        terminated = truncated = False
        while True:
            mask = None
            if team.wants_masks and not terminated:
                mask = mask_in(observation, info)
                if mask is None and env.may_have_mask_method:  # The test saves a generator.
                    mask = yield from _asked_masks(env)
                lane.asks_for_masks = env.may_have_mask_method
            if not is_first:
                team.complete(seat, reward, bool(terminated), bool(truncated), info)
            if terminated or truncated:
                break
            team.offer(seat, is_first, observation, mask, info, receiver)
            given = yield ACTIONS
            is_taken = type(given) is Stepped
            outcome = yield env.adopt_step(*given) if is_taken else env.start_step(given)
            observation, reward, terminated, truncated, info = env.finish_step(outcome)
            is_first = False
        team.end(observation, mask)
        if seating.once:
            return


@dataclasses.dataclass
class _VectorRows:
    """What a vector has returned from a step or a reset. Each field has a row for each member."""

    observations: Any
    masks: list[Any] | None
    info: list[Any]
    """The values of the `info` keys that the agent asked for."""


class _Vector:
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
                masks = yield from _asked_masks(self._env)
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


@dataclasses.dataclass
class _Leaving:
    """An agent's last step."""

    observation: Any
    mask: Any
    reward: float
    terminated: bool
    truncated: bool
    info: Any


class _Game:
    """The script for a game of several agents, who may take turns, join and leave.

    A game may pay an agent after it has left. So a leaving agent's last step is held back, and late
    rewards are added to it. It is held for `Hold.steps`, or until the episode ends.
    """

    def __init__(self, env: Environment, seating: Seating, resume: Receiver) -> None:
        self._env = env
        self._seating = seating
        self._resume = resume
        self._team_named = functools.lru_cache(REMEMBERED_AGENTS)(self._find_team)
        self._usual_team = functools.lru_cache(REMEMBERED_AGENTS)(seating.usual_team)
        self._name_of: TeamOf = self._usual_team
        """The name of each agent's team in this episode."""
        self._state_space: Any = None
        self._state_check = ObservationCheck(space=None)
        assert env.multi_agent is not None
        self._multi_agent = env.multi_agent
        self._multi_agent.team_of = lambda agent: self._team_of(agent).name
        self._seats: dict[Any, int] = {}
        self._held: dict[Any, _Leaving] = {}
        self._left_at: Leavers[int] = Leavers()
        self._time = 0
        self._hold = seating.hold

    def play(self) -> Script:
        try:
            yield from self._play_episode()
            while not self._seating.once:
                yield from self._play_episode()
        finally:
            for agent in list(self._seats):
                self._team_of(agent).playing -= agent not in self._held
                self._unseat(agent)

    def _play_episode(self) -> Script:
        env = self._env
        started = yield env.start_reset()
        if cast := self._seating.cast:
            self._name_of = cast(list(env.attribute("agents"))) or self._usual_team
        state = yield from self._state()
        observations, infos = env.finish_reset(started)
        nothing: ByAgent = dict.fromkeys(observations, False)
        outcomes: Outcomes = observations, nothing, nothing, nothing, infos
        self._left_at.clear()
        while True:
            observations, _, terminated, truncated, infos = outcomes
            acting = [a for a in observations if not (terminated[a] or truncated[a])]
            masks = yield from self._masks(acting, observations, infos)
            for agent, own in observations.items():
                seen = own if self._state_space is None else (own, state)
                outcome = [field[agent] for field in outcomes[1:]]
                if leaving := self._add_outcome(agent, masks.get(agent), seen, *outcome):
                    self._leave(agent, leaving, is_held=bool(acting and self._hold.steps))
            if self._held:
                self._release(after_steps=self._hold.steps if acting else 0)
            if not acting:
                break
            actions = dict.fromkeys(acting)
            for _ in acting:
                agent, actions[agent] = yield ACTIONS
            outcomes = env.finish_step((yield env.start_step(actions)))
            if self._state_space is not None:
                state = yield from self._state()
            self._time += 1
        if self._seating.team_of or self._name_of is not self._usual_team:
            means = self._multi_agent.mean_returns()
            env.tally.metrics.add({TEAM_RETURN + team: mean for team, mean in means.items()})

    def _state(self) -> Script:
        """The result of the game's `state`, or None if the agent has not asked for it."""
        if not self._seating.wanted.state:
            return None
        state = yield self._env.start_state()
        if self._state_space is None:
            self._state_space = space_of_state(self._env.declared("state_space"), state)
            self._state_check = ObservationCheck(self._state_space, "the state")
        return self._env.finish_state(state, self._state_check)

    def _masks(self, acting: list[Any], observations: ByAgent, infos: ByAgent) -> Script:
        masked = [agent for agent in observations if self._team_of(agent).wants_masks]
        masks = {agent: mask_in(observations[agent], infos[agent]) for agent in masked}
        if lacking := [agent for agent in acting if agent in masks and masks[agent] is None]:
            asked = yield from _asked_masks(self._env)
            for agent in lacking:
                masks[agent] = mask_of_agent(asked, agent, self._team_of(agent).spaces.action_space)
        return masks

    def _add_outcome(
        self,
        agent: Any,
        mask: Any,
        observation: Any,
        reward: float,
        terminated: bool,
        truncated: bool,
        info: Any,
    ) -> _Leaving | None:
        """Add the agent's rows. If this is its last step, that is returned and not added."""
        team = self._team_of(agent)
        has_ended = terminated or truncated
        if agent in self._left_at:
            self._pay_late(agent, reward, comes_back=not has_ended)
        is_first = agent not in self._seats
        if has_ended:
            if is_first or agent in self._held:
                return None
            last_mask = None if terminated else mask
            return _Leaving(observation, last_mask, reward, terminated, truncated, info)
        if is_first:
            self._release(after_steps=self._hold.needed, keeping=SPARE_SEATS)
            self._seats[agent] = self._seating.seat_in(team)
        else:
            team.complete(self._seats[agent], reward, False, False, info)
        receiver = functools.partial(self._receive, agent)
        team.offer(self._seats[agent], is_first, observation, mask, info, receiver)
        return None

    def _receive(self, agent: Any, action: Any) -> None:
        self._resume((agent, action))

    def _leave(self, agent: Any, leaving: _Leaving, is_held: bool) -> None:
        self._left_at.add(agent, self._time)
        self._team_of(agent).playing -= 1
        if is_held:
            leaving.info = self._team_of(agent).wanted_of(leaving.info)
            self._held[agent] = copy.deepcopy(leaving)
        else:
            self._add_last_step(agent, leaving)

    def _release(self, after_steps: float, keeping: int = 0) -> None:
        while len(self._held) > keeping:
            oldest = next(iter(self._held))
            if self._time - self._left_at.get(oldest, -math.inf) < after_steps:
                return
            self._add_held_step(oldest)

    def _pay_late(self, agent: Any, reward: float, comes_back: bool) -> None:
        delay = self._time - self._left_at[agent]
        if agent in self._held:
            self._held[agent].reward += reward
            # A game may pay an agent as it comes back. Later, that may be only a name used again.
            if reward or (comes_back and self._hold.is_finding_out):
                self._hold.longest_delay = max(self._hold.longest_delay, delay)
        elif reward:
            raise too_late(agent, delay)
        if comes_back:
            del self._left_at[agent]
            if agent in self._held:
                self._add_held_step(agent)

    def _add_held_step(self, agent: Any) -> None:
        self._hold.released += 1
        self._add_last_step(agent, self._held.pop(agent))

    def _add_last_step(self, agent: Any, last: _Leaving) -> None:
        team = self._team_of(agent)
        team.complete(self._seats[agent], last.reward, last.terminated, last.truncated, last.info)
        team.end(last.observation, last.mask)
        self._unseat(agent)

    def _unseat(self, agent: Any) -> None:
        self._team_of(agent).free_seats.append(self._seats.pop(agent))

    def _team_of(self, agent: Any) -> Team:
        return self._team_named(agent, self._name_of(agent))

    def _find_team(self, agent: Any, name: str) -> Team:
        observations, actions = (
            self._env.attribute(method)(agent) for method in ("observation_space", "action_space")
        )
        seat = Seat(observations, actions, state_space=self._state_space)
        return self._seating.team_for(agent, seat, name)
