import pytest
import torch
from hypothesis import settings

import asyncrl

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the chaos tests at full length")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture
async def server():
    async with asyncrl.Server("tcp://127.0.0.1:0") as server:
        yield server


@pytest.fixture
async def client(server):
    async with asyncrl.connect(server.address) as client:
        yield client
