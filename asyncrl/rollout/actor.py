"""The `Actor` that each `play` coroutine gets, with its `actor.env`."""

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
    """One player of episodes. Its `id` is unique in the run, and seeds `rng` and `env`."""

    def __init__(self, number: int, config: Config, tally: Tally | None = None) -> None:
        self.id = number
        tally = Tally() if tally is None else tally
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
        """The action mask of the latest step, in the environment's own form, or None.

        It is `observation["action_mask"]`, `info["action_mask"]` or `env.action_masks()`. A vector
        environment has a mask for each member. With several agents, pass one agent's observation,
        info and name.
        """
        return self._environment.mask(observation, info, agent)

    def report(self, steps: int = 0, episode_return: float | None = None, **metrics: Any) -> None:
        """Count steps and returns, for an agent that plays without `env`. Metrics are averaged."""
        self._tally.steps += operator.index(steps)
        if episode_return is not None and math.isfinite(episode_return):
            self._tally.returns.append(float(episode_return))
        self._tally.metrics.add(metrics)


def _without_checker(config: Config) -> Config:
    """Turn Gymnasium's checker off. It checks only the first step, but slows every step."""
    config = copy.copy(config)
    kwargs = {"disable_env_checker": True} | config.env.kwargs
    config.env = dataclasses.replace(config.env, kwargs=kwargs)
    return config


def environment_of(actor: Actor) -> Environment:
    """The actor's `Environment`. This is a function so that it is not a public attribute."""
    return actor._environment
