"""What a module keeps through `get_extra_state` goes wherever its weights go."""

import io

import numpy as np
import pytest
import torch
from fakes import assert_same
from torch import nn

import asyncrl
from asyncrl.learner import kept


class Keeper(nn.Linear):
    def __init__(self, state=None):
        super().__init__(4, 2)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state

    def describe(self, x):
        return [repr(self.state)] * len(x)


def model(state=None):
    return asyncrl.TorchModel(Keeper(state), device="cpu", methods="describe")


async def served_state(client):
    return str(await client.model("f").method("describe")(0))


STATES = {
    "a number": (1, 2.5),
    "a text": (None, "warm"),
    "nothing": ("warm", None),
    "a tensor of another shape": (torch.zeros(0), torch.ones(2, 3)),
    "a tensor that was not there": ({"mean": None}, {"mean": torch.ones(2), "best": -np.inf}),
    "an array that was not there": ([np.zeros(1)], [np.ones(1), np.ones(2, "f4")]),
    "each kind": (
        {"t": torch.zeros(1).bfloat16(), "a": np.zeros(1), 3: (np.float32(0), [])},
        {"t": torch.ones(2).bfloat16(), "a": np.ones(2), 3: (np.float32(1), [2**70, b"x"])},
    ),
}


@pytest.mark.parametrize("kind", STATES)
async def test_extra_state_reaches_the_server_its_replica_and_its_restart(tmp_path, kind):
    first, published = STATES[kind]
    async with (
        asyncrl.Server(directory=tmp_path) as primary,
        asyncrl.Server(follow=primary) as replica,
        asyncrl.connect(primary) as client,
        asyncrl.connect(replica) as follower,
    ):
        primary.bind("f", model(first))
        replica.bind("f", model(first))
        await client.model("f").publish(Keeper(published).state_dict(prefix="_orig_mod."))
        assert await served_state(client) == repr(published)
        weights, _ = await follower.model("f").weights()
        assert await served_state(follower) == repr(published)
        await client.checkpoint()
    saved = asyncrl.load_checkpoint(tmp_path).weights["f"]
    assert_same(saved["_extra_state"], weights["_extra_state"])
    async with asyncrl.Server(directory=tmp_path) as again, asyncrl.connect(again) as client:
        again.bind("f", model(first))
        assert await served_state(client) == repr(published)


async def test_a_publish_without_extra_state_keeps_the_newest_and_not_a_spares(server, client):
    server.bind("f", model(0))
    for state in (1, 2, 3):
        await client.model("f").publish(Keeper(state).state_dict())
    await client.model("f").publish(nn.Linear(4, 2).state_dict())
    assert await served_state(client) == "3"


async def test_extra_state_that_cannot_travel_stays_as_it_was_bound(server, client):
    server.bind("f", model(io.BytesIO()))
    await client.model("f").publish(nn.Linear(4, 2).state_dict())
    assert set((await client.model("f").weights())[0]) == {"weight", "bias"}
    assert "BytesIO" in await served_state(client)


async def test_extra_state_that_has_diverged_or_has_no_taker_is_refused(server, client):
    server.bind("f", model())
    server.bind("plain", asyncrl.TorchModel(nn.Linear(4, 2), device="cpu"))
    with pytest.raises(asyncrl.RequestError, match="_extra_state holds NaN"):
        await client.model("f").publish(Keeper({"mean": torch.tensor(np.nan)}).state_dict())
    with pytest.raises(asyncrl.RequestError, match="_extra_state is unexpected"):
        await client.model("plain").publish(Keeper().state_dict())


def test_a_learner_starts_from_extra_state_of_another_structure():
    offered = {"0.weight": np.ones((2, 4)), "0.bias": np.ones(2), "0._extra_state": [np.ones(1)]}
    learner = nn.Sequential(Keeper())
    kept.Kept("policy", learner).start_from({"": offered})
    assert isinstance(learner[0].state[0], torch.Tensor)
