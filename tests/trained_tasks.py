"""Training on a small task, and playing its policy in the ways that users get it back."""

import json

import lifecycle
import numpy as np
import onnxruntime
from in_process import invoke

import asyncrl

SETTINGS = {
    "ppo": {"batch_size": 256, "minibatch_size": 128, "unroll": 8, "epochs": 4},
    "dqn": {"min_size": 100, "batch_size": 32, "samples_per_insert": 4, "target_every": 20},
}


def trained(folder, task, steps, env=None, agent="ppo", **settings):
    config = {
        "agent": agent,
        "env": {"factory": task if ":" in task else f"tasks:{task}", **(env or {})},
        "rollout.concurrency": 4 if "vector" in (env or {}) else 16,
        "stop.env_steps": steps,
        "settings": SETTINGS[agent]
        | {"learning_rate": 1e-2, "gamma": 0.9, "hidden": [32], **settings},
    }
    config = asyncrl.load_config(config)
    assert not lifecycle.train(config, folder)["env_errors"]
    return config


def evaluation(folder):
    return json.loads(invoke("eval", folder, "--json", "--episodes", 60))


class BothWays:
    """A key's policy from `load_policy` and as ONNX, whose `inputs` come from an observation."""

    def __init__(self, folder, inputs, key="policy"):
        self._policy, self._inputs = asyncrl.load_policy(folder, key=key), inputs
        invoke("export", folder, "--out", folder / "policy.onnx", "--key", key)
        self._session = onnxruntime.InferenceSession(folder / "policy.onnx")
        self.names = [one.name for one in self._session.get_inputs()]
        self.reset()

    def reset(self):
        self._policy.reset()
        sizes = [one.shape[1] for one in self._session.get_inputs() if one.name == "state"]
        self._state = [np.zeros((1, size), np.float32) for size in sizes]

    def __call__(self, observation, mask=None):
        masks = [] if mask is None else [np.array([mask], bool)]
        inputs = dict(zip(self.names, self._inputs(observation) + masks + self._state, strict=True))
        (exported,), *self._state = self._session.run(None, inputs)
        action = self._policy(observation, mask)
        assert action == exported
        return action


def mean_return(env, policy, mask_of=lambda env, info: info.get("action_mask")):
    total = 0.0
    for seed in range(40):
        (observation, info), is_over = env.reset(seed=seed), False
        policy.reset()
        while not is_over:
            observation, reward, *ends, info = env.step(policy(observation, mask_of(env, info)))
            total, is_over = total + reward, any(ends)
    return total / 40
