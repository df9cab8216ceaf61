"""Replicas build the same model, and sample differently from it."""

import asyncio

import numpy as np
import torch
from fakes import running

import asyncrl
from asyncrl.models.torch.seeding import Seeds
from asyncrl.run.roles.records import Listening, ReplicaRole
from asyncrl.run.roles.replica import run_replica


class Noisy(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("unpublished", torch.rand(()), persistent=False)

    def forward(self, rows):
        return rows + self.unpublished, torch.rand_like(rows)


def setup(server, config):
    server.bind("policy", asyncrl.TorchModel(Noisy(), device="cpu"))


async def play(client, config, actor):
    pass


async def test_two_replicas_do_not_draw_the_same_noise(server):
    config = asyncrl.Config(agent=__name__)
    config.server.threads = 1
    setup(server, config)
    answers = []
    for _ in range(2):
        events = asyncio.Queue()
        role = ReplicaRole(server.address, Listening("tcp://127.0.0.1:0"))
        async with running(run_replica(role, config, events.put_nowait)):
            address = (await events.get()).address
            async with asyncrl.connect(address) as client:
                answers.append(await client.model("policy")(np.zeros(4, np.float32)))
    (built, noise), (built_again, other_noise) = answers
    assert built.tolist() == built_again.tolist()
    assert noise.tolist() != other_noise.tolist()


def test_graphs_follow_a_seed_that_is_set_after_the_model_is_made(monkeypatch):
    def first_seed(later):
        monkeypatch.setattr("asyncrl.models.torch.seeding._models", iter([0]))
        torch.manual_seed(0)
        seeds = Seeds(None)
        torch.manual_seed(later)
        return next(seeds)

    assert first_seed(1) == first_seed(1) != first_seed(2)
