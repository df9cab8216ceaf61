import importlib.util

import pytest
import torch

import asyncrl

if importlib.util.find_spec("hypothesis"):  # The GPU's tests run without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")
torch.set_num_threads(1)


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
