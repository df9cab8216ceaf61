"""The work of the training benchmarks, which is the same for every side, and how it is timed."""

import collections
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import gymnasium
import numpy as np
from gymnasium.wrappers import TransformObservation

STEP_SECONDS = 0.010  # the mean of an uneven simulator
WARM_UP_SECONDS = 1.0  # after the first update
TARGET_RETURN, SOLVING_SECONDS = 475, 60
FIRST_STEPS = "BENCHMARK_FIRST_STEPS"
"""The variable that names a file. Each uneven simulator adds the time of its first step to it."""


def cartpole():
    return gymnasium.make("CartPole-v1")


class Uneven(gymnasium.Wrapper):
    """CartPole as a slow simulator. A step waits for a log-normal time."""

    def __init__(self):
        super().__init__(cartpole())
        self._first_steps = os.environ.get(FIRST_STEPS)

    def step(self, action):
        time.sleep(STEP_SECONDS * self.np_random.lognormal(mean=-0.5, sigma=1))
        if self._first_steps:
            with open(self._first_steps, "a") as file:
                file.write(f"{time.time()}\n")
            self._first_steps = None
        return self.env.step(action)


def in_parts():
    """CartPole with a Dict observation."""
    part = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    space = gymnasium.spaces.Dict(cart=part, pole=part)
    return TransformObservation(cartpole(), lambda x: {"cart": x[:2], "pole": x[2:]}, space)


def tic_tac_toe():
    from pettingzoo.classic.tictactoe import tictactoe

    return tictactoe.env()


def pong():
    from asyncrl.envs import atari

    return atari.make("Pong")


@dataclass(frozen=True)
class Task:
    make: Callable
    count: int
    """How many environments."""
    settings: dict
    """As asyncrl's agent names them."""


def ppo(make, count, **changes):
    """An update takes 16 steps of each environment."""
    settings = {"batch_size": 16 * count, "minibatch_size": 512, "epochs": 3, "gamma": 0.98}
    settings |= {"learning_rate": 5e-3, "gae_lambda": 0.8, "entropy_weight": 0.0}
    return Task(make, count, settings | changes)


DQN = {"batch_size": 128, "samples_per_insert": 8, "min_size": 2000, "hidden": [128, 128]}
TASKS = {
    "cartpole": ppo(cartpole, 64),
    "uneven-64": ppo(Uneven, 64),
    "uneven-256": ppo(Uneven, 256),
    "memory": ppo(cartpole, 64, memory="lstm"),
    "dict": ppo(in_parts, 64),
    "pettingzoo": ppo(tic_tac_toe, 64, unroll=8),
    "atari": ppo(pong, 8, unroll=16, minibatch_size=128, epochs=2, learning_rate=2.5e-4),
    "dqn": Task(cartpole, 32, DQN),
}


class RateWatch:
    """Steps a second, from an update after the warm-up until one that is `seconds` later."""

    def __init__(self, seconds):
        self._seconds = seconds
        self._warm_at = None
        self._first = self._last = None

    def is_over(self, steps, returns=()):
        """Call it after each update, with the total of the steps that were trained on."""
        now = time.perf_counter()
        self._warm_at = self._warm_at or now + WARM_UP_SECONDS
        if now < self._warm_at:
            return False
        self._first = self._first or (now, steps)
        self._last = now, steps
        return now - self._first[0] >= self._seconds

    def result(self):
        seconds, steps = np.subtract(self._last, self._first)
        return {"steps_per_second": steps / seconds}


class SolvingWatch:
    """Times from its first call until the last 100 training episodes average the target."""

    def __init__(self):
        self._recent = collections.deque([0.0] * 100, 100)
        self._start = None

    def is_over(self, steps, returns=()):
        """`returns` are of the episodes that have ended since the last call."""
        self._start = self._start or time.perf_counter()
        self._seconds = time.perf_counter() - self._start
        self._steps = steps
        self._recent.extend(returns)
        is_solved = bool(returns) and statistics.fmean(self._recent) >= TARGET_RETURN
        return is_solved or self._seconds > SOLVING_SECONDS

    def result(self):
        mean = statistics.fmean(self._recent)
        return {"seconds": self._seconds, "env_steps": self._steps, "mean_return": mean}
