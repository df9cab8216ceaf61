"""The quick way to step many inline environments whose observations are plain arrays.

Most steps are *ordinary*: they end no episode, bring no mask, and have the declared shape and
dtype. One loop steps all the environments. The ordinary steps are then checked, counted and added
together, as columns. Any other step is handed to its environment's script, which takes the usual
path.
"""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncrl.rollout.checks import LARGEST_REWARD, NUMBERS
from asyncrl.rollout.environment import Environment
from asyncrl.rollout.hosting.interrupting import under_way
from asyncrl.rollout.masks import MASK
from asyncrl.rollout.seats.teams import Receiver, Team

_FEWEST = 6  # For fewer, the columns cost more than they save.


class Stepped(NamedTuple):
    """A step that `step_lanes` has already taken. A script is sent it in place of an action."""

    outcome: Any
    error: Exception | None = None


class Lane:
    """One environment that `step_lanes` steps. It stands in for the seat's receiver."""

    def __init__(self, env: Environment, seat: int, resume: Receiver) -> None:
        self.env = env
        self.seat = seat
        self.resume = resume
        self.step = env.player.step
        self.asks_for_masks = False
        """Whether each step must be followed by a call of `action_masks`."""


def step_lanes(team: Team, lanes: Sequence[Lane], actions: Sequence[Any]) -> None:
    """Step each environment with its action. The loop is written for speed."""
    tally = lanes[0].env.tally
    if len(lanes) < _FEWEST:
        for lane, action in zip(lanes, actions, strict=True):
            lane.resume(action)
        return
    space = team.spaces.observation_space
    wants_masks = team.wants_masks
    shape = space.shape
    dtype = np.dtype(space.dtype.type)
    cast: Any = team.cast
    blocked_before = tally.blocked_seconds
    call = under_way.call
    started = mark = time.perf_counter()
    ordinary = []
    observations = []
    rewards = []
    for lane, action in zip(lanes, actions, strict=True):
        mark += 1e-6  # The watcher needs a new number for each call, and this is the cheapest.
        call[0] = mark
        try:
            outcome = lane.step(action)
            if call[0] < 0:
                raise under_way.error()
            if type(outcome) is tuple and not lane.asks_for_masks:
                observation, reward, terminated, truncated, info = outcome
                if type(observation) is not np.ndarray or observation.dtype is not dtype:
                    observation = np.asarray(observation, cast)
                is_plain = observation.shape == shape and observation.dtype is dtype
                is_special = terminated or truncated or (info and wants_masks and MASK in info)
                if is_plain and not is_special and type(reward) in NUMBERS:
                    ordinary.append(lane)
                    observations.append(observation.tobytes())  # The next may share its buffer.
                    rewards.append(reward)
                    continue
            stepped = Stepped(outcome)
        except Exception as error:
            stepped = Stepped(None, error)
        call[0] = 0.0
        lane.resume(stepped)
    call[0] = 0.0
    tally.blocked_seconds = blocked_before + time.perf_counter() - started
    if ordinary:
        batch = np.ndarray((len(ordinary), *shape), dtype, bytearray().join(observations))
        _add_columns(team, ordinary, batch, list(map(float, rewards)))


def _add_columns(team: Team, lanes: list[Lane], batch: NDArray[Any], rewards: list[float]) -> None:
    is_sound = batch.dtype.kind != "f" or math.isfinite(np.vdot(batch, batch))
    if not (is_sound and math.hypot(*rewards) < LARGEST_REWARD):  # The scripts find the bad row.
        for lane, observation, reward in zip(lanes, batch, rewards, strict=True):
            lane.resume(Stepped((observation, reward, False, False, {})))
        return
    for lane, reward in zip(lanes, rewards, strict=True):
        env = lane.env
        env.steps += 1
        env.episode_return += reward
    env.tally.steps += len(lanes)
    team.add_ordinary_steps([lane.seat for lane in lanes], rewards, batch, lanes)
