"""Configs from Python: dicts, and the user's own objects in place of names."""

import json
import sys
import threading
import types

import gymnasium
import own_networks
import pytest
import tasks
from commands import run
from jupyter_client.manager import run_kernel

import asyncrl
from asyncrl import names
from asyncrl.config.loading import checked, table_of, text_of
from asyncrl.run.joining import servers_config

GAME = """
import gymnasium, numpy as np, torch, asyncrl

PAYS = 1

class Game(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), float(action == PAYS), True, False, {}

class Net(torch.nn.Linear):
    def __init__(self, observation_space, action_space):
        super().__init__(1, 4)
"""
NOTEBOOK = [
    GAME,
    """
gymnasium.register("Notebook-v0", entry_point="__main__:Game")
settings = {"network": Net, "batch_size": 64, "minibatch_size": 32, "unroll": 8}
source = {"env": {"id": "Notebook-v0"}, "rollout.concurrency": 4, "settings": settings}
config = asyncrl.load_config(source, {"stop.mean_return": 0.9})
first = await asyncrl.train(config, "run")
assert asyncrl.load_policy("run", config=config)(np.ones(1, np.float32)) == 1
""",
    """
PAYS = 0
env = {"factory": lambda: Game(), "mode": "process"}
more = {"rollout.concurrency": 1, "stop.env_steps": first["env_steps"] + 200}
second = await asyncrl.train(asyncrl.load_config(source | {"env": env}, more), "run", resume=True)
assert second["updates"] > first["updates"] and second["mean_return"] < 0.5, second
""",
]
AGENT = """
from __future__ import annotations

import asyncio, dataclasses, typing, asyncrl

@dataclasses.dataclass
class Settings:
    number: typing.Literal[3, 4] = 3

def setup(server, config):
    server.bind("double", lambda x: 2 * x)

async def play(client, config, actor):
    actor.report(steps=1, episode_return=await client.call("double", config.settings.number))

config = {"agent": __import__("__main__"), "stop.env_steps": 10, "settings": {"number": 4}}
requirements = asyncrl.Requirements(torch=False)
print(asyncio.run(asyncrl.train(asyncrl.load_config(config), "run"))["mean_return"])
"""


def test_a_notebook_trains_and_resumes_with_its_own_classes_and_ids(tmp_path):
    with run_kernel(cwd=str(tmp_path)) as kernel:
        for cell in NOTEBOOK:
            reply = kernel.execute_interactive(cell, timeout=100)["content"]
            assert reply["status"] == "ok", "\n".join(reply["traceback"])
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"cloudpickle" not in stored
    with pytest.raises(asyncrl.ConfigError, match=r"settings\.network was the Python object Net"):
        asyncrl.load_policy(tmp_path / "run")
    with pytest.raises(asyncrl.ConfigError, match=r"env\.factory was the Python object <lambda>"):
        asyncrl.load_config(tmp_path / "run/config.toml").spaces()


def test_a_script_may_be_its_own_agent(tmp_path):
    assert json.loads(run("-c", AGENT, program=[sys.executable], cwd=tmp_path).out) == 8


def test_a_dict_reads_as_its_file_does_and_is_left_alone():
    config = asyncrl.load_config("catch-dqn")
    source = table_of(config)
    assert asyncrl.load_config(source) == config
    assert asyncrl.load_config(source, {"settings.gamma": 0.5}).settings.gamma == 0.5
    assert source == table_of(config)
    with pytest.raises(asyncrl.ConfigError, match=r"unknown key 'stop\.env_step'"):
        asyncrl.load_config({"stop.env_step": 1})


def test_an_object_that_can_be_imported_is_stored_by_its_name():
    config = asyncrl.load_config("cartpole")
    config.env.id, config.env.factory = None, tasks.Marked
    config.settings.network = own_networks.Sets
    text = text_of(checked(config))
    assert 'factory = "tasks:Marked"' in text
    assert 'network = "own_networks:Sets"' in text


def test_an_agent_may_be_any_object_with_its_parts():
    from asyncrl.agents import dqn

    parts = {name: getattr(dqn, name) for name in ("setup", "play_together", "Settings")}
    agent = types.SimpleNamespace(**parts)
    assert asyncrl.load_config({"agent": agent, "settings.n_step": 7}).settings.n_step == 7


async def test_an_object_that_cannot_be_pickled_is_named_before_anything_starts(tmp_path):
    lock = threading.Lock()

    def make():
        with lock:
            return tasks.Doors()

    with pytest.raises(asyncrl.ConfigError, match=r"make cannot be sent.*lock"):
        await asyncrl.train(asyncrl.load_config({"env.factory": make}), tmp_path)
    assert not (tmp_path / "config.toml").exists()


async def test_a_network_is_never_imported_because_a_server_names_it():
    table = table_of(asyncrl.load_config("cartpole", {"settings.network": "os:abort"}))
    async with asyncrl.Server("tcp://127.0.0.1:0") as server:
        server.expose(names.CONFIG, lambda: table)
        with pytest.raises(asyncrl.ConfigError, match="imports 'os:abort'"):
            await servers_config(server.address, 10)
        assert (await servers_config(server.address, 10, only_plays=True)).settings.network is None


def test_an_id_stays_plain_text_and_one_that_cannot_be_carried_says_why(monkeypatch):
    lock = threading.Lock()
    spec = gymnasium.envs.registration.EnvSpec("Locked-v0", lambda: lock and tasks.Doors())
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    config = checked(asyncrl.load_config({"env": {"id": spec.id, "mode": "process"}}))
    assert type(config.env.id) is str
    with pytest.raises(asyncrl.ConfigError, match=r"'Locked-v0' cannot be sent.*lock"):
        config.spaces()
    lock = True
    assert config.spaces()[1] == tasks.Doors.action_space
