"""The quick way to step many inline environments whose observations are plain arrays.

Most steps are *ordinary*: they end no episode, bring no mask, and have the declared form. One loop
makes all the steps, and the ordinary ones are then checked, counted and added as columns. Any other
step goes to its environment's script, which treats it like every step of other environments.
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
    """What a script is sent in place of an action, once that has been taken."""

    outcome: Any
    error: Exception | None = None


class Lane:
    """The receiver of one such environment."""

    def __init__(self, env: Environment, seat: int, resume: Receiver) -> None:
        self.env = env
        self.seat = seat
        self.resume = resume
        self.step = env.player.step
        self.asks_for_masks = False
        """Whether the method `action_masks` may have to follow a step."""


def step_lanes(team: Team, lanes: Sequence[Any], actions: Sequence[Any]) -> None:
    tally = lanes[0].env.tally
    if len(lanes) < _FEWEST:
        for lane, action in zip(lanes, actions, strict=True):
            lane.resume(action)
        return
    space, wants_masks = team.spaces.observation_space, team.wants_masks
    shape, dtype = space.shape, np.dtype(space.dtype.type)
    cast: Any = team.cast
    blocked_before = tally.blocked_seconds
    call, mark = under_way.call, time.perf_counter()
    started = mark
    ordinary, observations, rewards = [], [], []
    for lane, action in zip(lanes, actions, strict=True):
        call[0] = mark = mark + 1e-6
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
    team.go_on([lane.seat for lane in lanes], rewards, batch, lanes)
