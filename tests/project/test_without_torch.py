"""The install without torch, in a venv that holds only what its wheel asks for."""

import asyncio
import contextlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import TOY, Command, metrics, run, sets, summary
from fakes import free_address
from packaging.requirements import Requirement
from venvs import link_distributions, needed_by

import asyncrl
from asyncrl.config.agents import built_in_agents

ROOT = Path(__file__).parents[2]
FIX = "run `pip install torch`"
SHORT_RUNS = {
    "ppo": ("cartpole", {"batch_size": 64, "minibatch_size": 64}),
    "dqn": ("catch-dqn", {"min_size": 20, "batch_size": 4}),
    "selfplay": ("tsp", {"cities": 6, "min_size": 20, "simulations": 4, "steps_per_game": 1}),
    "efficientzero": ("catch-efficientzero", {"min_size": 20, "batch_size": 4}),
    "pathplan": ("pathplan", {"episodes_per_batch": 2}),
}


def installed_in(home):
    (folder,) = home.glob("lib/*/site-packages/asyncrl-*.dist-info")
    return importlib.metadata.Distribution.at(folder)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The dependencies are links into this environment, which saves downloading them."""
    home = tmp_path_factory.mktemp("without_torch")
    venv.create(home, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", home / "bin/python"]
    subprocess.run([*pip, "install", "--no-deps", ROOT / "deploy/without_torch"], check=True)
    link_distributions(home, needed_by(installed_in(home)))
    return home


@pytest.fixture
def there(home, tmp_path):
    """The options that run a command in that venv, out of the checkout's reach."""
    env = os.environ | {"PYTHONPATH": ""}
    return {"program": [home / "bin/asyncrl"], "cwd": tmp_path, "env": env}


@pytest.fixture
def python_there(home, there):
    return there | {"program": [home / "bin/python", "-c"]}


def test_it_asks_for_all_that_the_full_install_does_but_torch(home):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    full = set(map(Requirement, project["dependencies"]))
    installed = installed_in(home)
    asked = {Requirement(text) for text in installed.requires if "extra ==" not in text}
    assert asked < full
    assert [requirement.name for requirement in full - asked] == ["torch"]
    assert set(installed.metadata.get_all("Provides-Extra")) == {*project["optional-dependencies"]}


@pytest.mark.parametrize("agent", built_in_agents())
def test_its_workers_feed_a_server_that_has_torch(there, tmp_path, agent):
    name, settings = SHORT_RUNS[agent]
    options = sets(rollout__concurrency=2, stop__env_steps="none", eval__every_steps="none")
    options += sets(**{f"settings__{key}": value for key, value in settings.items()})
    address, folder = free_address(), tmp_path / "run"
    with contextlib.ExitStack() as stack:
        serve = stack.enter_context(
            Command("serve", name, "--bind", address, "--out", folder, *options)
        )
        workers = [
            stack.enter_context(Command("rollout", "--connect", address, "--role", role, **there))
            for role in ("play", *asyncrl.load_config(name).rollout.roles)
        ]

        def has_learned():
            for command in workers:
                assert command.process.poll() is None, command.read()
            return any(line["updates"] for line in metrics(folder))

        serve.until(has_learned)
        if agent == "ppo":
            assert json.loads(run("status", address, "--json", **there).out)["running"]
        serve.process.terminate()
        serve.ends_with(130)
        for command in workers:
            command.ends_with(0)
    assert summary(folder)["env_steps"] > 0


async def test_its_client_calls_a_torch_model(python_there, server):
    module = torch.nn.Linear(2, 1)
    server.bind("f", asyncrl.TorchModel(module))
    code = f"""
import numpy as np
from asyncrl import *

with connect_blocking({server.address!r}) as client:
    print(client.model("f")(np.ones(2, np.float32)).item())
"""
    done = await asyncio.to_thread(run, code, **python_there)
    assert np.isclose(float(done.out), module(torch.ones(2)).item())


def test_names_that_need_torch_say_how_to_get_it(python_there):
    code = """
import asyncrl

for name in ("TorchModel", "to_torch"):
    try:
        getattr(asyncrl, name)
    except ImportError as error:
        assert isinstance(error, asyncrl.TorchMissing)
        print(error)
"""
    model, function = run(code, **python_there).out.splitlines()
    assert model.startswith("asyncrl.TorchModel needs torch")
    assert function.startswith("asyncrl.to_torch needs torch")
    assert FIX in model


@pytest.mark.parametrize("command", [["train"], ["serve", "--bind", "tcp://127.0.0.1:0"]], ids=str)
def test_commands_that_need_torch_say_how_to_get_it(there, tmp_path, command):
    done = run(*command, status=1, **there)
    assert FIX in done.err
    assert "Traceback" not in done.err
    assert not list(tmp_path.glob("runs/*"))


def test_an_agent_file_that_imports_torch_says_how_to_get_it(there, tmp_path):
    (tmp_path / "mine.py").write_text("import torch")
    (tmp_path / "mine.toml").write_text('agent = "mine.py"')
    done = run("rollout", "mine.toml", "--connect", free_address(), status=1, **there)
    assert FIX in done.err.splitlines()[0]


def test_an_agent_in_numpy_trains_there(there, tmp_path):
    run("train", TOY, "--serial", "--out", "run", *sets(stop__env_steps=100), **there)
    assert summary(tmp_path / "run")["updates"] > 0
