"""What one `play` coroutine is handed."""

import math
import operator
from collections.abc import Awaitable
from typing import Any

import numpy as np

from asyncrl.agent.metrics import Tally
from asyncrl.config.schema import Config
from asyncrl.rollout.environment import Environment, find_mask
from asyncrl.rollout.vector import VectorEnvironment


class Actor:
    """`id` is unique in the run, across machines and resumes. It seeds `rng` and `env`."""

    def __init__(self, number: int, config: Config, tally: Tally) -> None:
        self.id = number
        own, for_env = np.random.SeedSequence([config.seed, number]).spawn(2)
        self.rng = np.random.default_rng(own)
        kind = VectorEnvironment if config.env.vector else Environment
        self.env = kind(config, np.random.default_rng(for_env), tally)
        """The config's environment, made on first use. It counts steps and returns by itself."""
        self._tally = tally

    def action_mask(self, observation: Any, info: Any, agent: Any = None) -> Awaitable[Any]:
        """The mask for the step that `env` has just shown, as it gives it, or None if it has none.

        It is `observation["action_mask"]`, `info["action_mask"]` or `env.action_masks()`. A vector
        environment has one for each member. With several agents, pass what this `agent` got.
        """
        return find_mask(self.env, observation, info, agent)

    def report(self, steps: int = 0, episode_return: float | None = None, **metrics: Any) -> None:
        """Count steps and a finished episode of the agent's own game, and add to metric means."""
        self._tally.steps += operator.index(steps)
        if episode_return is not None and math.isfinite(episode_return):
            self._tally.returns.append(float(episode_return))
        self._tally.metrics.add(metrics)
