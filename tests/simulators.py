"""Environments as people write them. Each is driven by its keyword arguments."""

import asyncio
import os
import random
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

import asyncrl
from asyncrl.reports import Tally


def config_of(factory, mode="inline", vector=None, **kwargs):
    config = asyncrl.load_config({})
    config.env.mode, config.env.vector, config.env.kwargs = mode, vector, kwargs
    if factory.endswith("-v0"):
        config.env.id = f"{__name__}:{factory}"
    else:
        config.env.factory = f"{__name__}:{factory}"
    return config


def env_of(config, number=0):
    tally = Tally()
    return asyncrl.Actor(number, config, tally).env, tally


class Counting(gymnasium.Env):
    """Shows its step count, pays 1 a step, and is truncated after two. `step` returns `gives`."""

    observation_space, action_space = spaces.Box(0, np.inf, (2,)), spaces.Discrete(2)

    def __init__(self, space=None, **gives):
        self.observation_space = space or self.observation_space
        self.gives = gives

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return self.observation_space.sample() if self.gives else np.zeros(2, np.float32), {}

    def step(self, action):
        self.count += 1
        observation = self.gives.get("observation", np.full(2, self.count, np.float32))
        return observation, self.gives.get("reward", 1.0), False, self.count == 2, {}


def scaled():
    return wrappers.TransformReward(wrappers.RecordEpisodeStatistics(Counting()), lambda r: r / 100)


def normalised():
    return wrappers.NormalizeReward(Counting())


def _native(num_envs, resets, declares=True):
    vector = gymnasium.vector.SyncVectorEnv([scaled] * num_envs, autoreset_mode=resets)
    vector.metadata = dict(vector.metadata) if declares else {}
    return vector


gymnasium.register("Native-v0", lambda **_: scaled(), vector_entry_point=_native)


class OwnLoop(Counting):
    def __init__(self, when):
        super().__init__()
        if when == "made":
            asyncio.run(asyncio.sleep(0))

    def step(self, action):
        loop = asyncio.new_event_loop()
        try:
            loop.run_until_complete(loop.run_in_executor(None, int))
        finally:
            loop.close()
        return super().step(action)


class Heavy(Counting):
    """Notes in a file that it was made and closed. `starts` names how the first tries go."""

    def __init__(self, notes, starts=(), closing=0.0):
        super().__init__()
        self.notes, self.closing, self.lock = Path(notes), closing, threading.Lock()
        tries = self.notes.read_text().count("made") if self.notes.exists() else 0
        self.note("made")
        start = starts[tries] if tries < len(starts) else "well"
        if start == "raise":
            raise OSError("the port is taken")
        if start == "hang":
            threading.Event().wait()
        self.pid = os.getpid()
        self.draws = random.random(), np.random.random()

    def note(self, word):
        with self.notes.open("a") as file:
            print(word, file=file)

    def doubled(self):
        return 2 * self.count

    def close(self):
        if hasattr(self, "count"):
            time.sleep(self.closing)
            self.note("closed")
