"""What the Makefile checks and chooses before it installs."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Some of the index's real files. pip lists them by their names alone.
WHEELS = {
    "2.2.2": ["macosx_10_9_x86_64", "macosx_11_0_arm64"],
    "2.9.1": ["macosx_11_0_arm64"],
    "2.11.0": ["macosx_11_0_arm64"],
    "2.13.0": ["macosx_14_0_arm64"],
    "2.14.1": ["macosx_14_0_arm64"],
}


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def make(clone, *args, **variables):
    """Without the caller's settings for make and pip."""
    env = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(["make", *args], cwd=clone, env=env, capture_output=True, text=True)


def install_on(clone, platform, *args):
    """Real pip finds the wheels of that platform, and a stand-in prints what it is to install."""
    wheels, home = clone / "wheels", clone / ".venv"
    wheels.mkdir()
    for version, tags in WHEELS.items():
        for tag in tags:
            (wheels / f"torch-{version}-py3-none-{tag}.whl").touch()
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    # `import pip` here would break a later `import setuptools`, which some builds of torch need.
    (packages / "pip").symlink_to(importlib.metadata.distribution("pip").locate_file("pip"))
    (home / "bin/pip").write_text('#!/bin/sh\necho "asked: $*"\n')
    (home / "bin/pip").chmod(0o755)
    index = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    return make(clone, ".venv/.installed", *args, PIP_PLATFORM=platform, **index)


def test_an_old_python_is_named_before_anything_is_made(clone):
    (clone / "sitecustomize.py").write_text(
        "import platform, sys\n"
        "sys.version_info = (3, 9, 6)\n"
        "platform.python_version = lambda: '3.9.6'\n"
    )
    done = make(clone, "demo", f"PYTHON={sys.executable}", PYTHONPATH=str(clone))
    assert done.returncode
    assert f"needs Python 3.11 or newer, and {sys.executable} is Python 3.9.6" in done.stderr
    assert "PYTHON=" in done.stderr
    assert not (clone / ".venv").exists()


def test_an_absent_python_is_named(clone):
    done = make(clone, "demo", "PYTHON=python0")
    assert done.returncode
    assert "there is no python0" in done.stderr


def test_a_machine_that_has_the_tested_torch_gets_it_and_sees_progress(clone):
    done = install_on(clone, "macosx_14_0_arm64")
    assert "asked: install torch==2.13.0\n" in done.stdout
    assert "--quiet" not in done.stdout


def test_an_older_mac_gets_the_newest_torch_that_it_has(clone):
    done = install_on(clone, "macosx_13_0_arm64")
    assert done.returncode == 0
    assert "asked: install torch>=" in done.stdout
    assert "The newest that has is 2.11.0" in done.stderr


@pytest.mark.parametrize(
    ("platform", "cause"),
    [("macosx_14_0_x86_64", "is 2.2.2"), ("freebsd_14_0_amd64", "pip finds no torch")],
)
def test_a_machine_with_no_allowed_torch_is_told_what_it_can_do(clone, platform, cause):
    done = install_on(clone, platform)
    assert done.returncode
    assert cause in done.stderr
    assert "deploy/without_torch" in done.stderr
    assert "asked:" not in done.stdout


def test_a_torch_that_the_user_names_is_never_replaced(clone):
    done = install_on(clone, "macosx_13_0_arm64", "TORCH=torch>=2.13,<3")
    assert "asked: install torch>=2.13,<3\n" in done.stdout
