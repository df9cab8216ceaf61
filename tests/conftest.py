import importlib.util
import os

import pytest
import torch
from venvs import install_without_torch

import asyncrl
from asyncrl.process import collect_rarely

if importlib.util.find_spec("hypothesis"):  # The GPU's tests run without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")
torch.set_num_threads(1)
collect_rarely()


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the chaos tests at full length")
    parser.addoption(
        "--device",
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="where the tests that take `device` run",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.option.device.startswith("cuda"):
        pytest.skip("no CUDA device")


@pytest.fixture
def device(request):
    return request.config.option.device


@pytest.fixture
async def server():
    async with asyncrl.Server("tcp://127.0.0.1:0") as server:
        yield server


@pytest.fixture
async def client(server):
    async with asyncrl.connect(server.address) as client:
        yield client


@pytest.fixture(scope="session")
def torchless_home(tmp_path_factory):
    """A venv with the install that has no torch."""
    install_without_torch(home := tmp_path_factory.mktemp("without_torch"))
    return home


@pytest.fixture
def torchless(torchless_home, tmp_path):
    """The options that run a command in that venv, out of the checkout's reach."""
    env = os.environ | {"PYTHONPATH": ""}
    return {"program": [torchless_home / "bin/asyncrl"], "cwd": tmp_path, "env": env}
