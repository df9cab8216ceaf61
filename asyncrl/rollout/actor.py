"""What one `play` coroutine is handed."""

import copy
import dataclasses
import math
import operator
from collections.abc import Awaitable
from typing import Any

import numpy as np

from asyncrl.config.schema import Config
from asyncrl.reports import Tally
from asyncrl.rollout.environment import Environment
from asyncrl.rollout.vector import VectorEnvironment


class ActorEnv:
    """Gymnasium's `reset` and `step`, awaited. Other attributes are the environment's own."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self.reset = environment.reset
        self.step = environment.step
        self.close = environment.close

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._environment.attribute(name)


class Actor:
    """`id` is unique in the run, across machines and resumes. It seeds `rng` and `env`."""

    def __init__(self, number: int, config: Config, tally: Tally) -> None:
        self.id = number
        own, for_env = np.random.SeedSequence([config.seed, number]).spawn(2)
        self.rng = np.random.default_rng(own)
        kind = VectorEnvironment if config.env.vector else Environment
        if number and config.env.id and not config.env.vector:
            config = _without_checker(config)
        self._environment = kind(config, np.random.default_rng(for_env), tally)
        self.env = ActorEnv(self._environment)
        """The config's environment, made on first use. It counts steps and returns by itself."""
        self._tally = tally

    def action_mask(self, observation: Any, info: Any, agent: Any = None) -> Awaitable[Any]:
        """The mask for the step that `env` has just shown, as it gives it, or None if it has none.

        It is `observation["action_mask"]`, `info["action_mask"]` or `env.action_masks()`. A vector
        environment has one for each member. With several agents, pass what this `agent` got.
        """
        return self._environment.mask(observation, info, agent)

    def report(self, steps: int = 0, episode_return: float | None = None, **metrics: Any) -> None:
        """Count steps and a finished episode of the agent's own game, and add to metric means."""
        self._tally.steps += operator.index(steps)
        if episode_return is not None and math.isfinite(episode_return):
            self._tally.returns.append(float(episode_return))
        self._tally.metrics.add(metrics)


def _without_checker(config: Config) -> Config:
    """Gymnasium's checker looks only at the first step, and slows all. Actor 0 keeps it."""
    config = copy.copy(config)
    kwargs = {"disable_env_checker": True} | config.env.kwargs
    config.env = dataclasses.replace(config.env, kwargs=kwargs)
    return config


def environment_of(actor: Actor) -> Environment:
    """No attribute, since those of an `Actor` are public."""
    return actor._environment
