"""The code in examples/ runs."""

import json
import os
import re
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import Command, in_own_network, run, sets, summary
from fakes import free_address
from fastapi.testclient import TestClient
from in_process import invoke

import asyncrl

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/fixtures/released-examples"
"""The first release's examples that ppo's settings replace. They must go on working."""


def printed_by(script, capsys):
    torch.manual_seed(0)
    runpy.run_path(str(script), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "script",
    [
        ROOT / "examples/script_before.py",
        ROOT / "examples/script_after.py",
        RELEASED / "pettingzoo_game.py",
    ],
    ids=lambda script: script.stem,
)
def test_a_script_learns(script, capsys):
    lines = printed_by(script, capsys).splitlines()
    scores = [float(line.split()[-1]) for line in lines]
    assert max(scores[-4:]) > 1.1 * scores[0]


def test_goofspiel_values_each_bid(capsys):
    assert (
        len(re.findall(r"bid \d: 0\.\d\d", printed_by(ROOT / "examples/goofspiel.py", capsys))) == 5
    )


def test_the_search_over_a_transformer_closes_the_brackets(capsys):
    _, text, last = printed_by(ROOT / "examples/sequence_search.py", capsys).splitlines()
    assert text.startswith("([([")
    for _ in range(6):
        text = re.sub(r"\(\)|\[\]", "", text, count=1)
    assert text == ""
    assert last == "Without the tree, there are 0."


def test_ppo_goes_on_from_cloned_play(tmp_path):
    printed = run(program=[sys.executable, ROOT / "examples/demonstrations.py"], cwd=tmp_path).out
    teacher, afresh, cloned = (float(line.split()[-1]) for line in printed.splitlines())
    assert cloned > 0.8 * teacher > 2 * afresh


def test_orders_that_spread_the_armies_are_found_better_than_standing_still():
    printed = run(ROOT / "examples/orders.py", program=[sys.executable]).out
    holding, _, *sampled = map(float, re.findall(r"(0\.\d+) of the ring", printed))
    assert len(sampled) == 4
    assert max(sampled) > holding + 0.03


def test_the_recurrent_agent_learns_to_remember(tmp_path):
    run("train", RELEASED / "recurrent.toml", "--out", tmp_path)
    assert summary(tmp_path)["stopped_by"] == "mean_return"


def test_the_web_app_answers_with_ever_newer_weights():
    from fastapi_app import app

    with TestClient(app) as web:
        assert web.post("/act", json=[1, 2]).status_code == 422
        while (answer := web.post("/act", json=[0, 0, 0.1, 0]).json())["version"] < 2:
            time.sleep(0.01)
    assert answer["action"] in (0, 1)


def test_the_external_simulator_drives_the_loop(tmp_path):
    address, program = free_address(), [sys.executable, ROOT / "examples/external_simulator.py"]
    with Command("serve", "--no-learner", "--bind", address, "--out", tmp_path):
        _, *returns = run(address, program=program).out.split()
    assert [float(one) >= 8 for one in returns] == [True] * 8


def test_the_wandb_example_logs_offline(tmp_path):
    program = in_own_network(sys.executable, ROOT / "examples/log_to_wandb.py")
    environment = os.environ | {"HOME": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    assert "stopped by callback" in run(program=program, cwd=tmp_path, env=environment).out
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"explained_variance" in log.read_bytes()


def test_sac_swings_the_pendulum_up_and_its_policy_loads(tmp_path):
    """Random actions get about −1,200."""
    invoke(
        "train",
        ROOT / "examples/sac.toml",
        "--serial",
        "--out",
        tmp_path,
        "--set=stop.eval_return=-500",
    )
    assert summary(tmp_path)["stopped_by"] == "eval_return"
    assert asyncrl.load_policy(tmp_path)(np.float32([1, 0, 0])).shape == (1,)


@pytest.mark.parametrize("changes", [[], ["--set=env.vector=16", "--set=rollout.concurrency=4"]])
def test_the_actor_critic_balances_the_pole_on_single_environments_and_vectors(tmp_path, changes):
    """Random actions get about 22."""
    config = ROOT / "examples/actor_critic.toml"
    invoke("train", config, "--serial", "--out", tmp_path, "--set=stop.mean_return=100", *changes)
    assert summary(tmp_path)["stopped_by"] == "mean_return"


def test_the_graph_network_finds_the_way(tmp_path):
    printed = run(program=[sys.executable, ROOT / "examples/graph_network.py"], cwd=tmp_path).out
    at_random, learnt = (float(line.split()[-1]) for line in printed.splitlines())
    assert at_random < 0.6 < 0.8 < learnt


def test_the_pettingzoo_game_trains_both_keys_with_a_remote_worker_and_local_inference(tmp_path):
    config, address = ROOT / "examples/pettingzoo.toml", free_address()
    options = sets(stop__env_steps=4000, settings__memory="gru", rollout__inference="local")
    with Command("serve", config, "--bind", address, "--out", tmp_path, *options) as serve:
        run("rollout", config, "--connect", address, *options)
        serve.ends_with(0)
    assert min(asyncrl.load_checkpoint(tmp_path).versions.values()) > 1
    figures = json.loads(invoke("eval", tmp_path, "--json", "--episodes", 2))
    assert figures["return_crosses"] == -figures["return_noughts"]


def test_breakthrough_is_trained_rated_and_played(tmp_path, monkeypatch):
    options = sets(stop__env_steps=900, rollout__concurrency=16, settings__min_size=100)
    options += sets(settings__arena_every=30, settings__arena_games=16, settings__steps_per_game=1)
    invoke("train", ROOT / "examples/breakthrough.toml", "--serial", "--out", tmp_path, *options)
    ratings = json.loads(invoke("rate", tmp_path, "--json"))["ratings"]
    assert ratings[-1]["elo"] > ratings[0]["elo"] + 100
    typed = iter(["A2B3", "q"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    assert "\n2 . x x x x\n" in invoke("play", tmp_path)


@pytest.mark.parametrize("example", ["simple_spread", "connect_four"])
def test_a_config_of_several_agents_trains_and_is_evaluated(tmp_path, example):
    small = sets(stop__env_steps=1200, rollout__concurrency=4, settings__batch_size=256)
    invoke("train", ROOT / f"examples/{example}.toml", "--serial", "--out", tmp_path, *small)
    assert summary(tmp_path)["updates"] > 1
    assert not summary(tmp_path)["env_errors"]
    found = json.loads(invoke("eval", tmp_path, "--json", "--episodes", 20))["mean_return"]
    assert found < -10 if example == "simple_spread" else 0 < found <= 1
