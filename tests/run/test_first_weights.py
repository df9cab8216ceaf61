"""`--init-from` with weights for a part of the network."""

import logging

import numpy as np
import pytest
import torch
from commands import sets
from in_process import invoke

import asyncrl
from asyncrl.run.given_weights import publish_initial

BRIEF = sets(stop__env_steps=100, rollout__concurrency=2, settings__batch_size=32)


def test_the_learner_starts_from_the_part_and_leaves_the_rest(tmp_path):
    part = {"actor.4.bias": np.float32([5, -5])}
    asyncrl.save_weights(part, tmp_path / "part.safetensors")
    for name, first in ("with", ["--init-from", tmp_path / "part.safetensors"]), ("without", []):
        invoke(
            "train",
            "--serial",
            "--out",
            tmp_path / name,
            *BRIEF,
            *first,
            "--set=settings.learning_rate=0",
        )
    given, plain = (asyncrl.load_checkpoint(tmp_path / name) for name in ("with", "without"))
    assert given.versions["policy"] > 2
    assert given.weights["policy"]["actor.4.bias"].tolist() == [5, -5]
    assert (
        given.weights["policy"]["critic.0.weight"] == plain.weights["policy"]["critic.0.weight"]
    ).all()


def test_a_run_is_never_taken_for_a_part(tmp_path):
    invoke(
        "train",
        "--serial",
        "--out",
        tmp_path / "raw",
        *BRIEF,
        "--set=settings.normalise_observations=false",
    )
    with pytest.raises(asyncrl.ConfigError, match=r"encoder\.moments\.mean is missing"):
        invoke("train", "--serial", "--out", tmp_path / "new", "--init-from", tmp_path / "raw")


def network():
    body = torch.nn.ModuleDict({"own": torch.nn.Linear(2, 3)})
    heads = {"left": torch.nn.Linear(3, 1), "right": torch.nn.Linear(3, 1)}
    whole = torch.nn.ModuleDict({"body": body, **heads})
    whole.register_buffer("mark", torch.ones(()))
    return whole


async def start_from(state, server, client, folder):
    server.bind("policy", asyncrl.TorchModel(network()))
    torch.save(state, folder / "part.pt")
    await publish_initial(client, folder / "part.pt")


async def test_a_submodules_own_weights_find_their_place(server, client, tmp_path, caplog):
    caplog.set_level(logging.INFO, "asyncrl")
    own = torch.nn.Linear(2, 3)
    await start_from(own.state_dict(), server, client, tmp_path)
    weights, _ = await client.model("policy").weights()
    assert weights["body.own.weight"].tolist() == own.weight.tolist()
    assert "left_as_it_was='mark, left, right'" in caplog.text


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        (torch.nn.Linear(3, 1).state_dict(), r"fit both left\. and right\."),
        (
            {"left.bias": torch.zeros(1), "left.weight": torch.zeros(9)},
            "'policy', left.weight has shape",
        ),
        ({"left.bias": torch.zeros(1), "lefty.weight": torch.zeros(1, 3)}, "do not fit"),
        ({k: v for k, v in network().state_dict().items() if k != "mark"}, "mark is missing"),
        ({}, "do not fit"),
    ],
)
async def test_what_is_no_part_is_refused(server, client, tmp_path, state, cause):
    with pytest.raises(asyncrl.ConfigError, match=cause):
        await start_from(state, server, client, tmp_path)
