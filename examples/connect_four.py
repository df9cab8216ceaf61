"""PettingZoo's Connect Four: a game of two agents for training, and of one for evaluations."""

import gymnasium
import numpy as np
from pettingzoo.classic.connect_four.connect_four import raw_env


def connect_four(against_random=False):
    return AgainstRandom(raw_env()) if against_random else raw_env()


class AgainstRandom(gymnasium.Env):
    """The agent takes either side, and the other side moves at random. A win returns 1."""

    def __init__(self, game):
        self._game = game
        self.observation_space = game.observation_space("player_0")
        self.action_space = game.action_space("player_0")

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._game.reset()
        self._side = self._game.agents[self.np_random.integers(2)]
        return self._after_the_opponent(), {}

    def step(self, action):
        self._game.step(action)
        observation = self._after_the_opponent()
        has_won = self._game.rewards[self._side] > 0
        return observation, float(has_won), self._game.terminations[self._side], False, {}

    def _after_the_opponent(self):
        game = self._game
        if game.agent_selection != self._side and not game.terminations[self._side]:
            legal = np.flatnonzero(game.observe(game.agent_selection)["action_mask"])
            game.step(self.np_random.choice(legal))
        return game.observe(self._side)
