"""CartPole as a slow simulator whose steps differ in length, and the PPO settings of every side.

It imports nothing from asyncrl, so that it loads in Sample Factory's environment too.
"""

import time

import gymnasium

ENVIRONMENTS, STEP_SECONDS, SECONDS = 64, 0.010, 12
SETTINGS = {"batch_size": 1024, "minibatch_size": 512, "epochs": 3, "learning_rate": 5e-3}
SETTINGS |= {"gamma": 0.98, "gae_lambda": 0.8, "entropy_weight": 0.0}


class Uneven(gymnasium.Wrapper):
    """A step waits for a log-normal time, with a mean of `STEP_SECONDS`."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        time.sleep(STEP_SECONDS * self.np_random.lognormal(mean=-0.5, sigma=1))
        return self.env.step(action)
