"""Small tasks that cannot be solved without masks, memory, a collating network or two keys.

An illegal action raises a `ConfigError`, which ends a run at once, where other errors are forgiven.
"""

import gymnasium
import numpy as np
from gymnasium import spaces

import asyncrl

DOORS = 6


def require_legal(mask, action):
    if not mask[action]:
        raise asyncrl.ConfigError(f"played {action}, and the mask was {mask}")


def some_doors(rng):
    """At least two."""
    mask = rng.random(DOORS) < 0.3
    mask[rng.choice(DOORS, 2, replace=False)] = True
    return mask.astype(np.int8)


class Doors(gymnasium.Env):
    """The highest open door pays. Only the mask, which is kept in `place`, says which are open."""

    action_space = spaces.Discrete(DOORS, start=10)

    def __init__(self, place="info"):
        self._place = place
        self.observation_space = spaces.Box(0, 1, (1,))
        if place == "observation":
            parts = {
                "observation": self.observation_space,
                "action_mask": spaces.MultiBinary(DOORS),
            }
            self.observation_space = spaces.Dict(parts)
        if place == "method":
            self.action_masks = lambda: self.mask.astype(bool).tolist()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._left = 3
        return self._show()

    def step(self, action):
        require_legal(self.mask, action - 10)
        reward = float(action - 10 == np.flatnonzero(self.mask)[-1]) / 3
        self._left -= 1
        observation, info = self._show()
        return observation, reward, False, not self._left, info

    def _show(self):
        self.mask = some_doors(self.np_random) * bool(self._left)
        observation = np.zeros(1, np.float32)
        if self._place == "observation":
            observation = {"observation": observation, "action_mask": self.mask}
        return observation, {"action_mask": self.mask} if self._place == "info" else {}


class Recall(gymnasium.Env):
    """Shows a cue once, and two to four steps later asks for it. Guessing gets a third.

    With `masked`, the other actions are legal only while it waits, and they are the only ones then.
    """

    observation_space = spaces.Dict(cue=spaces.Discrete(4), asks=spaces.Box(0, 1, (1,)))

    def __init__(self, masked=False):
        self.action_space = spaces.Discrete(5 if masked else 3)
        self._masked = masked

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._cue, self._left = int(self.np_random.integers(3)), self.np_random.integers(2, 5)
        return self._show(self._cue)

    def step(self, action):
        if self._masked:
            require_legal(self._mask(), action)
        is_over = not self._left
        self._left -= 1
        observation, info = self._show(3)
        return observation, float(is_over and action == self._cue), is_over, False, info

    def _mask(self):
        return np.array([not self._left] * 3 + [self._left > 0] * 2)

    def _show(self, cue):
        observation = {"cue": cue, "asks": np.float32([not self._left])}
        return observation, {"action_mask": self._mask()} if self._masked else {}


class Marked(gymnasium.Env):
    """Name the sign of the one marked point of a set. The others cancel it out in the mean."""

    observation_space = spaces.Sequence(spaces.Box(-1, 1, (2,)), stack=True)
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._answer = int(self.np_random.integers(2))
        return points_for(self._answer, self.np_random), {}

    def step(self, action):
        return points_for(0, self.np_random), float(action == self._answer), True, False, {}


class Unmarked(Marked):
    def reset(self, seed=None, options=None):
        points, info = super().reset(seed=seed)
        return points[:0], info


def points_for(answer, rng):
    signs = np.tile([2 * answer - 1, 1 - 2 * answer], rng.integers(1, 5))
    return rng.permutation(np.float32([signs, np.arange(len(signs)) == 0]).T)


class Opposites:
    """A parallel game. Both agents see one bit; "same" is paid to repeat it, and "other" not to."""

    possible_agents = ("same", "other")

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.agents, self._left = list(Opposites.possible_agents), 4
        return self._show(), self._infos()

    def step(self, actions):
        rewards = {a: (actions[a] == self._bit ^ (a == "other")) / 4 for a in self.agents}
        self._left -= 1
        observations, over = self._show(), dict.fromkeys(self.agents, not self._left)
        self.agents = self.agents if self._left else []
        return observations, rewards, over, dict.fromkeys(over, False), self._infos()

    def _infos(self):
        return {agent: {} for agent in self.possible_agents}

    def _show(self):
        self._bit = int(self._rng.integers(2))
        return dict.fromkeys(self.agents, self._bit)


class Crowd(Opposites):
    possible_agents = (*Opposites.possible_agents, *range(200))


class Churn(Opposites):
    """An endless game, in which a new agent takes the place of the last at each step."""

    possible_agents = (0,)

    def reset(self, seed=None, options=None):
        self.agents = [0]
        return {0: 0}, {}

    def step(self, actions):
        self.agents = [self.agents[0] + 1]
        return dict.fromkeys(self.agents, 0), actions, {}, {}, {}


class Relay:
    """All four at once, in a parallel game. Each agent sees a set of points, and must name its
    marked sign two steps later, when the mask lets it; "late" must name the other sign. That agent
    joins after a step, and so "early" leaves a step before the end.
    """

    possible_agents = ("early", "late")

    def observation_space(self, agent):
        return Marked.observation_space

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._ages = {"early": 0}
        self._answers = {agent: int(self._rng.integers(2)) for agent in self.possible_agents}
        self.agents = ["early"]
        return self._show(self.agents)

    def step(self, actions):
        assert sorted(actions) == self.agents
        rewards = {}
        for agent, action in actions.items():
            require_legal(self._mask(agent), action)
            rewards[agent] = float(action == self._answers[agent] ^ (agent == "late"))
            self._ages[agent] += 1
        self._ages.setdefault("late", 0)
        self.agents = [agent for agent, age in self._ages.items() if age < 3]
        over = {agent: agent not in self.agents for agent in actions}
        observations, infos = self._show(self.agents)  # Those who leave are shown nothing.
        return observations, rewards, over, {}, infos

    def _mask(self, agent):
        return np.int8([1, 1, 0] if self._ages[agent] == 2 else [0, 0, 1])

    def _show(self, agents):
        observations = {agent: points_for(self._answers[agent], self._rng) for agent in agents}
        for agent in agents:
            observations[agent] *= not self._ages[agent]
        return observations, {agent: {"action_mask": self._mask(agent)} for agent in agents}


def tictactoe():
    from pettingzoo.classic.tictactoe import tictactoe

    class Strict(tictactoe.raw_env):
        def step(self, action):
            if action is not None:
                require_legal(self.observe(self.agent_selection)["action_mask"], action)
            super().step(action)

    return Strict()
