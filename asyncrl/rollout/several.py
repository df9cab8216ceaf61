"""Checking and counting the episodes of an environment that has several agents."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from asyncrl.rollout import outcomes
from asyncrl.rollout.turns import ByAgent, Outcomes


class SeveralAgents:
    """Each action of an agent is a step. An episode's return is the mean of its agents'."""

    def __init__(self, observation_space: Callable[[Any], Any]) -> None:
        self.returns: dict[Any, float] = {}
        """Of this episode, by agent."""
        self.acting = 0
        """How many agents act next."""
        self._shapes_of = functools.lru_cache(maxsize=4096)(  # A game may make up new names.
            lambda agent: outcomes.shapes_of(observation_space(agent))
        )

    def misfits(self, observations: ByAgent) -> Iterator[str]:
        for agent, observation in observations.items():
            shapes = self._shapes_of(agent)
            if outcomes.plain_shape(observation) != shapes:
                yield from outcomes.misfits(observation, shapes, f"the observation of {agent!r}")

    def begin(self, observations: ByAgent) -> None:
        if not observations:
            raise ValueError("no agent is there to act after a reset")
        self.returns = dict.fromkeys(observations, 0.0)
        self.acting = len(observations)

    def count(self, outcome: Outcomes) -> tuple[int, float | None]:
        """The steps that were taken, and the return if they ended the episode."""
        _, rewards, terminated, truncated, _ = outcome
        for agent, reward in rewards.items():
            if not math.isfinite(reward):
                raise ValueError(f"the reward of {agent!r} is {reward}")
            self.returns[agent] = self.returns.get(agent, 0.0) + reward
        steps = self.acting
        self.acting = sum(not (terminated[agent] or truncated[agent]) for agent in rewards)
        return steps, None if self.acting else statistics.fmean(self.returns.values())
