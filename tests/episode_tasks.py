"""Small tasks for callbacks, candidates, actions in parts, time, a critic's keys and past versions.

None can be solved without its feature. Each best return is 1, unless its docstring says otherwise.
"""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tasks import require_legal

import asyncrl

CUES = 8
POINTS = spaces.Sequence(spaces.Box(-1, 1, (2,)), stack=True)


def _descend(decide, rng, depth, reward):
    """Each decision is made one call deeper, which no loop around `step` could do."""
    if not depth:
        return reward
    cue = int(rng.integers(3))
    return _descend(decide, rng, depth - 1, (decide(cue, reward) == cue) / 4)


def descent():
    return asyncrl.CallbackEnv(
        lambda decide, rng: _descend(decide, rng, 4, 0.0), spaces.Discrete(3), spaces.Discrete(3)
    )


def odd_one_out(rng, most=9):
    """Points of one sign, and one of the other. A point alone does not show which it is."""
    points = np.float32(rng.uniform(-0.1, 0.1, (rng.integers(3, most + 1), 2)))
    odd = int(rng.integers(len(points)))
    points[:, 0] = rng.choice([-1, 1])
    points[odd, 0] *= -1
    return points, odd


class OddOneOut(gymnasium.Env):
    """With `masked`, there is a second odd point, which is not legal."""

    observation_space = spaces.Dict(points=POINTS, left=spaces.Discrete(3))
    action_space = spaces.Discrete(100_000)

    def __init__(self, masked=False):
        self._masked = masked

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._left = 2
        return self._show()

    def step(self, action):
        require_legal(self._mask, action)
        reward = (action == self._odd) / 2
        self._left -= 1
        observation, info = self._show()
        return observation, reward, not self._left, False, info

    def _show(self):
        points, self._odd = odd_one_out(self.np_random)
        self._mask = np.ones(len(points), np.int8)
        if self._masked:
            points = np.concatenate([points[[self._odd]], points, -points[[self._odd] * 2]])
            self._mask, self._odd = np.int8([0, *self._mask, 1, 1]), self._odd + 1
        observation = {"points": points[: len(points) * bool(self._left)], "left": self._left}
        has_mask = self._masked and self._left
        return observation, {"action_mask": self._mask} if has_mask else {}


class MaskObserved(OddOneOut):
    """The mask is in the observation, with a flag for each point."""

    flags = spaces.Sequence(spaces.Discrete(2), stack=True)
    observation_space = spaces.Dict({**OddOneOut.observation_space, "action_mask": flags})

    def _show(self):
        observation, _ = super()._show()
        return observation | {"action_mask": np.int64(self._mask[: len(observation["points"])])}, {}


HORIZON_POINTS = np.float32([[0, 0], [1, 1], [0, 1]])


def horizon(left_over=3, last_mask=None):
    """The first point pays 1, and the episode is cut. The others pay 2 and -10, and end it."""

    def simulate(decide, rng):
        if chosen := decide({"points": HORIZON_POINTS}):
            return 2 if chosen == 1 else -10
        last = {"points": HORIZON_POINTS[:left_over]}
        return decide(last, 1, truncated=True, action_mask=last_mask)

    return asyncrl.CallbackEnv(simulate, spaces.Dict(points=POINTS), spaces.Discrete(3))


class PointScores(torch.nn.Module):
    """A user's network for candidates."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.each = torch.nn.Linear(2, 16)

    @staticmethod
    def collate(observations):
        sets = [torch.tensor(one["points"]) for one in observations]
        return {"points": torch.nn.utils.rnn.pad_sequence(sets, batch_first=True)}

    def forward(self, batch):
        return batch["points"].sum(1).tanh(), self.each(batch["points"]).tanh()


class RecallACandidate(gymnasium.Env):
    """Shows a colour once, and two steps later asks for the candidate of that colour."""

    observation_space = spaces.Dict(
        cue=spaces.Discrete(4), colours=spaces.Sequence(spaces.Discrete(4))
    )
    action_space = spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._cue, self._left = int(self.np_random.integers(3)), 2
        return self._show(self._cue), {}

    def step(self, action):
        is_over = not self._left
        reward = float(self._colours[action] == self._cue)
        self._left -= 1
        return self._show(3), reward, is_over, False, {}

    def _show(self, cue):
        count = self.np_random.integers(3, 5)
        self._colours = (3,) if self._left else tuple(self.np_random.permutation(count).tolist())
        return {"cue": cue, "colours": self._colours}


class Workbench(gymnasium.Env):
    """Every part of the action must fit the cue. Only the mask says which tools are there."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Dict(
        tool=spaces.Discrete(3, start=1),
        grip=spaces.Tuple([spaces.Box(0, 10, (1,)), spaces.MultiBinary(2)]),
    )

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._cue = int(self.np_random.integers(2))
        self._tools = self.np_random.permutation(np.int8([1, 1, 0]))
        return self._cue, {"action_mask": {"tool": self._tools}}

    def step(self, action):
        if action not in self.action_space:
            raise asyncrl.ConfigError(f"{action} is not of the action space")
        require_legal(self._tools, action["tool"] - 1)
        (force,), fingers = action["grip"]
        fits = (
            action["tool"] - 1 == np.flatnonzero(self._tools)[-1],
            1 - abs(force - (3 + 4 * self._cue)) / 4,
            fingers.tolist() == [self._cue, 1 - self._cue],
        )
        return self._cue, float(np.mean(fits)), True, False, {}


class Routes(gymnasium.Env):
    """Route 0 has one slow step, and then pays 1.2. Route 1 has three quick ones, and pays 1."""

    observation_space = spaces.Discrete(6)
    action_space = spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._place = 0
        return 0, {}

    def step(self, action):
        place = self._place
        self._place = {0: 2 if action else 1, 1: 5}.get(place, place + 1)
        reward = {1: 1.2, 4: 1.0}.get(place, 0.0)
        return (
            self._place,
            reward,
            self._place == 5,
            False,
            {"hours": 20 if self._place == 1 else 1},
        )


class Weather(gymnasium.Env):
    """The right answer to a cue pays 0.03, and the weather adds 1 or takes 1, whatever is done."""

    action_space = spaces.Discrete(CUES)

    def __init__(self, shows_weather=True):
        parts = {"cue": spaces.Discrete(CUES), "weather": spaces.Discrete(2)}
        self.observation_space = spaces.Dict(parts if shows_weather else {"cue": parts["cue"]})

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._cue, self._weather = map(int, self.np_random.integers([CUES, 2]))
        return self._show(), {}

    def step(self, action):
        return self._show(), 0.03 * (action == self._cue) + 2 * self._weather - 1, True, False, {}

    def _show(self):
        parts = {"cue": self._cue, "weather": self._weather}
        return {key: parts[key] for key in self.observation_space}


class Blunders:
    """A parallel game. "leader" is paid for action 0, and any other gives "follower" a quiz.

    A trained leader never blunders, so only an earlier one teaches the follower its answers.
    """

    possible_agents = ("leader", "follower")
    QUESTIONS = WAITING = 40

    def observation_space(self, agent):
        return spaces.Discrete(self.QUESTIONS + 1)

    def action_space(self, agent):
        return spaces.Discrete(CUES)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self.agents, self._cue = list(self.possible_agents), None
        return dict.fromkeys(self.agents, self.WAITING), {agent: {} for agent in self.agents}

    def step(self, actions):
        rewards, seen = dict.fromkeys(self.agents, 0.0), dict.fromkeys(self.agents, self.WAITING)
        is_over = self._cue is not None or actions["leader"] == 0
        if self._cue is not None:
            rewards["follower"] = float(actions["follower"] == self._cue % CUES)
        elif is_over:
            rewards["leader"] = 1.0
        else:
            seen["follower"] = self._cue = int(self._rng.integers(self.QUESTIONS))
        ends = dict.fromkeys(self.agents, is_over)
        self.agents = [] if is_over else self.agents
        return seen, rewards, ends, dict.fromkeys(ends, False), {agent: {} for agent in ends}


class Fading(Blunders):
    """Its state is made of its agents, so it has no proper one once they have left."""

    state_space = spaces.Dict(dict.fromkeys(Blunders.possible_agents, spaces.Box(0, 1, (1,))))

    def __init__(self, final):
        self._final = final

    def state(self):
        if self.agents or self._final == "{}":
            return dict.fromkeys(self.agents, np.float32([1]))
        if self._final == "NaN":
            return dict.fromkeys(self.possible_agents, np.float32([np.nan]))
        raise RuntimeError("the game is over")


class Everything:
    """A parallel game of two `OddOneOut`s with masks, whose steps take time, and with a state."""

    possible_agents = ("a", "b")

    def __init__(self):
        self._envs = {agent: OddOneOut(masked=True) for agent in self.possible_agents}

    def observation_space(self, agent):
        return spaces.Dict({**OddOneOut.observation_space, "answer": spaces.Discrete(20)})

    def action_space(self, agent):
        return OddOneOut.action_space

    def state(self):
        return np.float32([env._odd for env in self._envs.values()])

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        seeds = [None, None] if seed is None else [seed, seed + 1]
        results = [env.reset(seed=one) for env, one in zip(self._envs.values(), seeds, strict=True)]
        return self._by_agent(results)

    def step(self, actions):
        results = self._by_agent([env.step(actions[a]) for a, env in self._envs.items()])
        self.agents = [] if results[2]["a"] else self.agents
        return results

    def _by_agent(self, results):
        seen, *middle, infos = (
            dict(zip("ab", one, strict=True)) for one in zip(*results, strict=True)
        )
        seen = {agent: seen[agent] | {"answer": self._envs[agent]._odd} for agent in seen}
        return seen, *middle, {agent: info | {"hours": 0.5} for agent, info in infos.items()}


def lottery(prize, fee, tickets=2):
    def simulate(decide, rng):
        decide(0)
        return prize - fee

    return asyncrl.CallbackEnv(simulate, spaces.Discrete(1), spaces.Discrete(tickets))
