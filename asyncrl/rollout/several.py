"""Checking and counting the episodes of an environment that has several agents."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from asyncrl.rollout import outcomes
from asyncrl.rollout.turns import REMEMBERED_AGENTS, ByAgent, Leavers, Outcomes


class SeveralAgents:
    """Each action of an agent is a step. An episode's return is the mean of its agents'."""

    def __init__(self, observation_space: Callable[[Any], Any]) -> None:
        self.team_of: Callable[[Any], str] = lambda agent: ""
        self.acting = 0
        """How many agents act next."""
        self._playing: dict[Any, str] = {}
        """The team of each agent that has not left."""
        self._leavers: Leavers[str] = Leavers()
        self._sizes: Counter[str] = Counter()
        self._rewards: defaultdict[str, float] = defaultdict(float)
        """Of this episode, by team, as the sizes are."""
        self._shapes_of = functools.lru_cache(REMEMBERED_AGENTS)(
            lambda agent: outcomes.shapes_of(observation_space(agent))
        )
        self._casts_of = functools.lru_cache(REMEMBERED_AGENTS)(
            lambda agent: outcomes.casts_of(observation_space(agent))
        )

    def as_cast(self, observations: ByAgent) -> list[Any]:
        return [outcomes.as_cast(one, self._casts_of(agent)) for agent, one in observations.items()]

    def misfits(self, observations: ByAgent) -> Iterator[str]:
        for agent, observation in observations.items():
            shapes = self._shapes_of(agent)
            if outcomes.plain_shape(observation) != shapes:
                yield from outcomes.misfits(observation, shapes, f"the observation of {agent!r}")

    def begin(self, observations: ByAgent) -> None:
        if not observations:
            raise ValueError("no agent is there to act after a reset")
        for record in (self._playing, self._leavers, self._sizes, self._rewards):
            record.clear()
        for agent in observations:
            self._admit(agent)
        self.acting = len(observations)

    def count(self, outcome: Outcomes) -> tuple[int, float | None]:
        """The steps that were taken, and the return if they ended the episode."""
        _, rewards, terminated, truncated, _ = outcome
        for agent, reward in rewards.items():
            if not abs(reward) < outcomes.LARGEST_REWARD:
                raise ValueError(f"the reward of {agent!r} is {reward}")
            team = self._playing[agent] if agent in self._playing else self._admit(agent)
            self._rewards[team] += reward
            if terminated[agent] or truncated[agent]:
                self._leavers.add(agent, self._playing.pop(agent))
        steps = self.acting
        self.acting = sum(not (terminated[agent] or truncated[agent]) for agent in rewards)
        return steps, None if self.acting else sum(self._rewards.values()) / self._sizes.total()

    def mean_returns(self) -> dict[str, float]:
        """Of this episode so far, by team."""
        return {team: self._rewards[team] / size for team, size in self._sizes.items()}

    def _admit(self, agent: Any) -> str:
        """Returns its team. An agent that comes back counts once."""
        team = self._leavers.pop(agent, None)
        if team is None:
            team = self.team_of(agent)
            self._sizes[team] += 1
        self._playing[agent] = team
        return team
