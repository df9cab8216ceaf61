"""The quick way to step many inline environments whose observations are plain arrays.

Most steps are *ordinary*: they end no episode, bring no mask, and have the declared shape. One loop
makes all the steps, and the ordinary ones are then checked, counted and added as columns. Any other
step goes to its environment's script, which treats it like every step of other environments.
"""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncrl.concurrency.interrupting import under_way
from asyncrl.rollout.environment import Environment
from asyncrl.rollout.masks import MASK
from asyncrl.rollout.outcomes import NUMBERS
from asyncrl.rollout.teams import Receiver, Team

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
        self.step = env.attribute("step")


def step_lanes(team: Team, lanes: Sequence[Any], actions: Sequence[Any]) -> None:
    tally = lanes[0].env.tally
    if len(lanes) < _FEWEST:
        for lane, action in zip(lanes, actions, strict=True):
            lane.resume(action)
        return
    shape, wants_masks = team.spaces.observation_space.shape, team.wants_masks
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
            if type(outcome) is tuple:
                observation, reward, terminated, truncated, info = outcome
                has_mask = lane.env.may_have_mask_method or (info and MASK in info)
                is_special = terminated or truncated or (wants_masks and has_mask)
                if not is_special and type(reward) in NUMBERS:
                    observation = np.array(
                        observation
                    )  # The next environment may share its buffer.
                    if observation.shape == shape:
                        ordinary.append(lane)
                        observations.append(observation)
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
        _add_columns(team, ordinary, observations, list(map(float, rewards)))


def _add_columns(
    team: Team, lanes: list[Lane], observations: list[Any], rewards: list[float]
) -> None:
    batch = np.array(observations)
    kind = batch.dtype.kind
    is_sound = kind in "biu" or (kind == "f" and math.isfinite(np.vdot(batch, batch)))
    if not (is_sound and math.isfinite(sum(rewards))):  # The scripts find the row that is not.
        for lane, observation, reward in zip(lanes, observations, rewards, strict=True):
            lane.resume(Stepped((observation, reward, False, False, {})))
        return
    for lane, reward in zip(lanes, rewards, strict=True):
        env = lane.env
        env.steps += 1
        env.episode_return += reward
    env.tally.steps += len(lanes)
    team.go_on([lane.seat for lane in lanes], rewards, batch, lanes)
