"""The script for a PettingZoo game, whose agents may take turns, join and leave."""

import functools
from typing import Any

from asyncrl.rollout.checks import ObservationCheck
from asyncrl.rollout.environment import TEAM_RETURN, Environment
from asyncrl.rollout.masks import mask_in, mask_of_agent
from asyncrl.rollout.multi_agent import REMEMBERED_AGENTS, ByAgent, Outcomes
from asyncrl.rollout.seats.late_rewards import HeldSteps, LastStep
from asyncrl.rollout.seats.scripts import ACTIONS, Script, asked_masks
from asyncrl.rollout.seats.teams import Receiver, Seating, Team, TeamOf
from asyncrl.rollout.survey import Seat, space_of_state


class GameScript:
    """An agent has a seat from joining until `HeldSteps` gives out its last step."""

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
        self._held = HeldSteps(seating.hold, give_out=self._add_last_step)

    def play(self) -> Script:
        try:
            yield from self._play_episode()
            while not self._seating.once:
                yield from self._play_episode()
        finally:
            for agent in list(self._seats):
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
        self._held.begin_episode()
        while True:
            observations, _, terminated, truncated, infos = outcomes
            acting = [a for a in observations if not (terminated[a] or truncated[a])]
            masks = yield from self._masks(acting, observations, infos)
            for agent, own in observations.items():
                seen = own if self._state_space is None else (own, state)
                outcome = [field[agent] for field in outcomes[1:]]
                if last := self._add_outcome(agent, masks.get(agent), seen, *outcome):
                    self._team_of(agent).playing.remove(self._seats[agent])
                    self._held.add(agent, last, game_goes_on=bool(acting))
            if not acting:
                break
            self._held.begin_step()
            actions = dict.fromkeys(acting)
            for _ in acting:
                agent, actions[agent] = yield ACTIONS
            outcomes = env.finish_step((yield env.start_step(actions)))
            if self._state_space is not None:
                state = yield from self._state()
        self._held.release_all()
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
            asked = yield from asked_masks(self._env)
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
    ) -> LastStep | None:
        """Add the agent's rows. If this is its last step, that is returned and not added."""
        team = self._team_of(agent)
        has_ended = terminated or truncated
        self._held.pay(agent, reward, comes_back=not has_ended)
        is_first = agent not in self._seats
        if has_ended:
            if is_first or self._seats[agent] not in team.playing:  # It has left before.
                return None
            last_mask = None if terminated else mask
            return LastStep(
                observation, last_mask, reward, terminated, truncated, team.wanted_of(info)
            )
        if is_first:
            self._held.make_room()
            self._seats[agent] = self._seating.seat_in(team)
        else:
            team.complete(self._seats[agent], reward, False, False, info)
        receiver = functools.partial(self._receive, agent)
        team.offer(self._seats[agent], is_first, observation, mask, info, receiver)
        return None

    def _receive(self, agent: Any, action: Any) -> None:
        self._resume((agent, action))

    def _add_last_step(self, agent: Any, last: LastStep) -> None:
        team = self._team_of(agent)
        team.complete(self._seats[agent], last.reward, last.terminated, last.truncated, last.info)
        team.end(last.observation, last.mask)
        self._unseat(agent)

    def _unseat(self, agent: Any) -> None:
        team, seat = self._team_of(agent), self._seats.pop(agent)
        team.playing.discard(seat)
        team.free_seats.append(seat)

    def _team_of(self, agent: Any) -> Team:
        return self._team_named(agent, self._name_of(agent))

    def _find_team(self, agent: Any, name: str) -> Team:
        observations, actions = (
            self._env.attribute(method)(agent) for method in ("observation_space", "action_space")
        )
        seat = Seat(observations, actions, state_space=self._state_space)
        return self._seating.team_for(agent, seat, name)
