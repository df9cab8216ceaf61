"""A test of memory: one marked symbol among a hundred others, which the last step asks for."""

import gymnasium
import numpy as np

SYMBOLS = 4


class Recall(gymnasium.Env):
    """Each step shows a random symbol, whether it is the marked one, and whether it asks.

    The mark is in the first five steps, and the question `delay` steps later. Guesses score 0.25.
    """

    observation_space = gymnasium.spaces.MultiDiscrete([SYMBOLS, 2, 2])
    action_space = gymnasium.spaces.Discrete(SYMBOLS)

    def __init__(self, delay=100):
        self.delay = delay

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.marked = self.np_random.integers(5)
        self.symbols = self.np_random.integers(SYMBOLS, size=self.marked + self.delay + 2)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        was_asked = self.time == self.marked + self.delay
        is_right = was_asked and action == self.symbols[self.marked]
        self.time += 1
        return self.observe(), float(is_right), bool(was_asked), False, {}

    def observe(self):
        is_marked, asks = self.time == self.marked, self.time == self.marked + self.delay
        return np.array([self.symbols[self.time], is_marked, asks])
