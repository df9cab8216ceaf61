"""`env.metrics`, and the record of an environment's spaces."""

import asyncio
import sys

import gymnasium
import numpy as np
import pytest
from commands import metrics, sets
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from in_process import invoke

import asyncrl
from asyncrl.monitoring.records import Figures
from asyncrl.reports import Tally
from asyncrl.rollout import recorded
from asyncrl.rollout.actor import Actor


class Goal(gymnasium.Env):
    """It succeeds in one episode of four, and says so at each step, rightly only at the last."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
    episodes = 0

    def reset(self, seed=None, options=None):
        self.episodes, self.left = self.episodes + 1, 3
        return np.float32([0]), {"is_success": True}

    def step(self, action):
        self.left -= 1
        info = {
            "is_success": bool(self.left) or self.episodes % 4 == 1,
            "text": "a",
            "entropy": 100,
        }
        return np.float32([self.left]), 0.0, not self.left, False, info


def train(folder, *options, factory="test_metrics_and_records:Goal"):
    small = sets(stop__env_steps=2000, rollout__concurrency=8, settings__batch_size=256)
    invoke("train", "--serial", "--out", folder, f"--set=env.factory={factory}", *small, *options)


@pytest.mark.parametrize("option", ["env.mode=inline", "env.vector=2"])
def test_a_value_of_the_last_info_is_averaged_in_training_and_in_evaluations(tmp_path, option):
    train(
        tmp_path,
        "--set",
        option,
        *sets(env__metrics='["is_success", "entropy"]', eval__every_steps=1000),
    )
    means = [line["is_success"] for line in metrics(tmp_path) if "is_success" in line]
    assert 0.15 < means[-1] < 0.35
    assert {line.get("entropy", 100) for line in metrics(tmp_path)} == {100}
    assert any(0 < line.get("agent_entropy", 0) < 1 for line in metrics(tmp_path))
    assert metrics(tmp_path)[-1]["eval_is_success"] == 1
    assert "is_success: 1.0" in invoke("eval", tmp_path, "--episodes=2")


async def means_of(config, step, steps):
    actor = Actor(0, config, tally := Tally())
    await actor.env.reset()
    for _ in range(steps):
        await step(actor.env)
    await actor.env.close()
    return tally.metrics.take_means()


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
async def test_so_it_is_in_each_autoreset_mode(mode):
    config = asyncrl.load_config({"env": {"factory": Goal, "vector": 2, "metrics": ["is_success"]}})
    config.make_actor_env = lambda: SyncVectorEnv([Goal] * 2, autoreset_mode=mode)
    steps = 12 if mode is AutoresetMode.SAME_STEP else 15
    assert await means_of(config, lambda env: env.step(np.zeros(2, int)), steps) == {
        "is_success": 0.25
    }


class Race:
    """Two agents, who finish one after the other."""

    possible_agents = "a", "b"
    metadata = {}  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Discrete(1)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        first = self.agents.pop(0)
        zeros, ended = dict.fromkeys(actions, 0), {agent: agent == first for agent in actions}
        return zeros, zeros, ended, zeros, {agent: {"left": len(self.agents)} for agent in actions}


async def test_each_agent_of_a_game_counts_as_it_ends():
    async def step(env):
        await env.step(dict.fromkeys(env.agents, 0))

    config = asyncrl.load_config({"env": {"factory": Race, "metrics": ["left", "absent"]}})
    assert await means_of(config, step, 2) == {"left": 0.5}


async def test_a_value_that_is_no_number_is_refused():
    config = asyncrl.load_config({"env": {"factory": Goal, "metrics": ["text"]}})
    with pytest.raises(asyncrl.ConfigError, match=r"info\['text'\] is 'a'"):
        await means_of(config, lambda env: env.step(0), 3)


def test_a_name_of_the_runs_own_is_refused():
    for name in *Figures.__struct_fields__, "std_return":
        with pytest.raises(asyncrl.ConfigError, match="of its own"):
            asyncrl.load_config("cartpole", {"env.metrics": [name]})


# Records


def test_each_kind_of_space_comes_back_equal():
    box = spaces.Box(np.float32([-np.inf, 0]), np.float32([1, np.inf]))
    parts = [
        *(box, spaces.Box(0, 255, (4, 4, 3), np.uint8), spaces.Box(0, 1, (2,), bool)),
        *(
            spaces.Box(-np.inf, np.inf, (2,), np.int64),
            spaces.Box(0, 1, ()),
            spaces.Box(0, 1, (0,)),
        ),
        *(spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 3]], start=[[1, 0]])),
        *(spaces.MultiBinary(3), spaces.MultiBinary([2, 2]), spaces.Text(5, charset="zab")),
        *(spaces.Sequence(box, stack=True), spaces.Graph(box, None), spaces.OneOf([box])),
        spaces.Dict([("z", box), ("a", spaces.Discrete(2))]),
    ]
    described = asyncrl.from_bytes(asyncrl.to_bytes(recorded._described(spaces.Tuple(parts))))
    for part, rebuilt in zip(parts, recorded._rebuilt(described), strict=True):
        assert (rebuilt, repr(rebuilt)) == (part, repr(part))


@pytest.mark.parametrize("agent", ["ppo", "dqn"])
def test_a_policy_loads_and_is_exported_without_its_simulator(tmp_path, monkeypatch, agent):
    (tmp_path / "licensed.py").write_text("from test_metrics_and_records import Goal")
    monkeypatch.chdir(tmp_path)
    config = {"agent": agent, "env": {"factory": "licensed:Goal"}, "stop": {"env_steps": 100}}
    asyncio.run(asyncrl.train(asyncrl.load_config(config), "run", serial=True))
    (tmp_path / "licensed.py").unlink()
    del sys.modules["licensed"]
    assert asyncrl.load_policy("run")(np.float32([1])) in (0, 1)
    invoke("export", "run", "--out", "policy.onnx")

    (tmp_path / "run/spaces.msgpack").write_bytes(b"\x91")
    with pytest.raises(asyncrl.CheckpointError, match=r"spaces\.msgpack is damaged"):
        asyncrl.load_policy("run")
    (tmp_path / "run/spaces.msgpack").unlink()
    with pytest.raises(asyncrl.ConfigError, match="cannot import licensed"):
        asyncrl.load_policy("run")
