"""Which keys of a worker's own replica run on the worker's loop."""

import numpy as np
import torch
from fakes import Scale

import asyncrl
from asyncrl.monitoring import status
from asyncrl.run.roles.agent_servers import serving_replica
from asyncrl.run.roles.records import Listening


def setup(server, config):
    server.bind("torch", asyncrl.TorchModel(torch.nn.Linear(1, 1), device="cpu"))
    server.bind("apart", asyncrl.TorchModel(torch.nn.Linear(1, 1), device="cpu"), inline=False)
    server.bind("own", Scale(1))
    server.bind("function", abs)


async def play(client, config, actor):
    pass


def inline_keys(server):
    return [name for name, key in server.stats()["keys"].items() if key["inline"]]


async def test_only_a_workers_replica_runs_torch_models_inline(server):
    config = asyncrl.Config(agent=__name__)
    setup(server, config)
    async with (
        serving_replica(config, server.address) as in_worker,
        serving_replica(config, server.address, Listening("tcp://127.0.0.1:0")) as by_itself,
    ):
        assert inline_keys(in_worker) == ["torch"]
        assert inline_keys(by_itself) == inline_keys(server) == []


async def test_status_learns_where_each_key_runs(server, client):
    setup(server, None)
    before = await status.read(client)
    for key in ("torch", "own"):
        await client.model(key)(np.ones(1, np.float32))
    keys = status.compare(before, await status.read(client)).keys
    assert (keys["torch"].device, keys["own"].device) == ("cpu", "")
