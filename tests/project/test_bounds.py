"""The lower bounds, and the uses of a dependency that only `make oldest` can see fail."""

import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from typer.testing import CliRunner

import asyncrl
from asyncrl.cli import app
from asyncrl.envs import atari

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_make_oldest_pins_all_that_a_user_can_install():
    program = [sys.executable, ROOT / "scripts/lower_bounds.py"]
    pins = subprocess.check_output(program, text=True).split()
    wanted = list(PROJECT["dependencies"])
    for extra, requirements in PROJECT["optional-dependencies"].items():
        if extra not in ("benchmarks", "dev"):
            wanted += requirements
    for requirement in map(Requirement, wanted):
        bounds = [one.version for one in requirement.specifier if one.operator == ">="]
        assert bounds, f"{requirement} has no lower bound"
        assert f"{requirement.name}=={bounds[0]}" in pins


@pytest.mark.parametrize(
    ("args", "status", "text"), [("train --help", 0, "--serial"), ("eval", 2, "Missing argument")]
)
def test_typer_agrees_with_its_click(args, status, text):
    """Beside a newer click, typer 0.15.0 fails the first, and 0.17.4 the second."""
    result = CliRunner().invoke(app, args)
    assert result.exit_code == status
    assert text in result.output


def test_ale_takes_the_options_of_its_vector_environment():
    """ale-py 0.11.0 has no `grayscale`."""
    envs = atari.make_vector(2, size=64, grey=False)
    envs.reset(seed=0)
    frames, *_ = envs.step(np.zeros(2, int))
    envs.close()
    assert frames.shape == (2, 4, 64, 64, 3)


def test_tensorboards_own_command_starts():
    """Before 2.21 it imports pkg_resources, which setuptools no longer has."""
    subprocess.run([sys.executable, "-m", "tensorboard.main", "--version"], check=True)


def test_gymnasium_steps_mujoco(tmp_path, monkeypatch):
    pytest.importorskip("mujoco", reason="only `make oldest` installs the extra [mujoco]")
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log there.
    env = asyncrl.load_config("halfcheetah").make_env()
    env.reset(seed=0)
    observation, *_ = env.step(np.zeros(6))
    assert observation.shape == (17,)
