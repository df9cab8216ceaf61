"""`--init-from` with weights for a part of the network."""

import logging

import numpy as np
import pytest
import torch
from commands import sets
from gymnasium import spaces
from in_process import invoke

import asyncrl
from asyncrl.agents.nn.encoders import Encoder
from asyncrl.agents.ppo.serving import objection_to_part
from asyncrl.agents.spaces.observations import Observations
from asyncrl.run.given_weights import publish_initial

BRIEF = sets(stop__env_steps=100, rollout__concurrency=2, settings__batch_size=32)


def test_the_learner_starts_from_the_part_and_leaves_the_rest(tmp_path):
    part = {"actor.4.weight": np.zeros((2, 64), np.float32), "actor.4.bias": np.float32([5, -5])}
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
            "--set=settings.normalise_observations=false",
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


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    invoke("train", "--serial", "--out", folder, *BRIEF)
    return asyncrl.load_checkpoint(folder).weights["policy"]


def train_from(weights, starts, folder, *options):
    part = {name: value for name, value in weights.items() if name.startswith(starts)}
    asyncrl.save_weights(part, folder / "part.safetensors")
    first = "--init-from", folder / "part.safetensors"
    invoke("train", "--serial", "--out", folder / "run", *BRIEF, *first, *options)
    return asyncrl.load_checkpoint(folder / "run").weights["policy"]


@pytest.mark.parametrize(
    ("starts", "cause"),
    [
        ("actor.", r"have actor\.0\.weight, but not encoder\.moments, .*observations=false"),
        (("actor.", "critic.", "returns."), r"but not encoder\.moments"),
        (("actor.", "encoder.moments.mean", "encoder.moments.variance"), r"moments\.count"),
    ],
)
def test_an_actor_without_its_whole_normaliser_is_refused(trained, tmp_path, starts, cause):
    with pytest.raises(asyncrl.ConfigError, match=cause):
        train_from(trained, starts, tmp_path)


@pytest.mark.parametrize(
    ("starts", "normalise"), [(("actor.", "encoder."), "true"), ("actor.", "false")]
)
def test_an_actor_starts_with_its_normaliser_or_with_none(trained, tmp_path, starts, normalise):
    options = sets(settings__normalise_observations=normalise, settings__learning_rate=0, seed=1)
    weights = train_from(trained, starts, tmp_path, *options)
    assert all((weights[n] == trained[n]).all() for n in trained if n.startswith(starts))


async def test_a_batch_norm_without_its_statistics_is_refused(server, client, tmp_path):
    whole = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    server.bind("policy", asyncrl.TorchModel(whole))
    torch.save(dict(whole.named_parameters()), tmp_path / "part.pt")
    with pytest.raises(asyncrl.ConfigError, match=r"lack 1\.running_mean, 1\.running_var"):
        await publish_initial(client, tmp_path / "part.pt")


def test_images_need_no_normaliser():
    space = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    encoder = Encoder(Observations(space, "auto"), normalise=True)
    whole = torch.nn.ModuleDict({"encoder": encoder, "actor": torch.nn.Linear(encoder.size, 2)})
    assert objection_to_part({"policy": whole}, "policy", ["actor.weight", "actor.bias"]) is None


def test_an_agent_that_only_reuses_ppos_setup_keeps_its_objection(trained, tmp_path):
    parts = "Settings, learn, play_together, setup"
    (tmp_path / "reused.py").write_text(f"from asyncrl.agents.ppo import {parts}")
    with pytest.raises(asyncrl.ConfigError, match=r"but not encoder\.moments"):
        train_from(trained, "actor.", tmp_path, *sets(agent=tmp_path / "reused.py"))
