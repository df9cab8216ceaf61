"""What the stored run folders need: their environments, and asking their policies.

`fixtures/make_runs.py` runs this module on the commits that wrote the folders. A folder's
`answers.msgpack` has a list of questions, and the answers that e73920b gave.
"""

import asyncio

import gymnasium
import numpy as np
from gymnasium import spaces

import asyncrl

ANSWERS = "answers.msgpack"


class Cube(gymnasium.Env):
    """`env.channel_axis` decides how its images are read, and `env.scale_wide_actions` its actions.

    The weights have the same shapes either way.
    """

    observation_space = spaces.Box(0, 255, (5, 5, 5), np.uint8)
    action_space = spaces.Box(np.float32([-1, 20]), np.float32([1, np.inf]))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._left = 6
        return self._show(), {}

    def step(self, action):
        self._left -= 1
        return self._show(), float(action[0]), not self._left, False, {}

    def _show(self):
        return self.np_random.integers(0, 256, (5, 5, 5), np.uint8)


class Lenient(gymnasium.Env):
    """Its observation has a mask, and it also takes the actions that the mask forbids."""

    observation_space = spaces.Dict(
        point=spaces.Box(-1, 1, (4,)), action_mask=spaces.MultiBinary(4)
    )
    action_space = spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._left = 6
        return self._show(), {}

    def step(self, action):
        self._left -= 1
        reward = float(self._point[action])
        return self._show(), reward, not self._left, False, {}

    def _show(self):
        self._point = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return {
            "point": self._point,
            "action_mask": self.np_random.permutation(np.int8([0, 0, 1, 1])),
        }


def answers_of(folder, questions):
    """A question with an `observation` is for `load_policy`. Any other is a served call."""
    if "observation" in questions[0]:
        return _actions(folder, questions)
    return asyncio.run(_outputs(folder, questions))


def _actions(folder, questions):
    """The questions to one key are one episode, so a memory carries over from each to the next."""
    keys = {question["key"] for question in questions}
    policies = {key: asyncrl.load_policy(folder, key=key) for key in keys}
    return [policies[one["key"]](one["observation"], one["mask"]) for one in questions]


async def _outputs(folder, questions):
    # a3322d7 imports this module for its environments, and does not have these.
    from asyncrl.run.folder import trained
    from asyncrl.run.roles.agent_servers import serving_trained

    outputs = []
    config, checkpoint = trained(folder, {}, best=False)
    async with serving_trained(config, checkpoint) as server, asyncrl.connect(server) as client:
        for question in questions:
            method = client.model(question["key"]).method(question["method"])
            outputs.append(await method.options(**question["options"])(*question["args"]))
    return outputs
