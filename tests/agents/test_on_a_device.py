"""Every agent's life on `--device` in bfloat16, with its learner under autocast."""

import subprocess
import sys

import lifecycle
import pytest
import torch
from commands import sets, summary


@pytest.mark.parametrize("case", lifecycle.CASES)
def test_an_agent_lives_in_bfloat16_and_every_parameter_learns(tmp_path, device, case, monkeypatch):
    if case in ("tictactoe", "connect-four"):
        pytest.importorskip("pyspiel")
    if case == "ppo-own-lstm" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        # Under autocast, torch hands an nn.LSTM to oneDNN even where that has no bfloat16.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    on_card = device != "cpu"
    options = {"server.device": device, "learner.device": device, "server.graphs": on_card}
    options["server.precision"] = "bfloat16"
    paths = lifecycle.live(case, tmp_path, options, learn_under_autocast=True)
    searches_on_the_server = case.startswith("efficientzero")
    assert paths == {"captured" if on_card and not searches_on_the_server else "eager"}


def test_a_numpy_call_on_bfloat16_is_caught(tmp_path, device, monkeypatch):
    def forgetful(output, calls):
        return list(zip(*(part.numpy() for part in output), strict=True))

    monkeypatch.setattr("asyncrl.agents.selfplay.matches.length.split", forgetful)
    with pytest.raises(Exception) as caught:
        lifecycle.live(
            "length", tmp_path, {"server.device": device, "server.precision": "bfloat16"}
        )
    assert "unsupported ScalarType BFloat16" in str(caught.getrepr(style="native"))


@pytest.mark.gpu
def test_ppo_solves_cartpole_on_a_captured_policy(tmp_path, device):
    options = sets(server__device=device, learner__device=device, server__graphs="true")
    command = [sys.executable, "-m", "asyncrl", "train", "cartpole", "--out", tmp_path, *options]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert summary(tmp_path)["stopped_by"] == "mean_return"
    assert log.count("a key runs") == log.count("a key runs captured") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "rule", "value"),
    [
        ("cartpole", "mean_return", 475),
        ("catch-dqn", "eval_return", 0.9),
        ("catch-efficientzero", "seconds", 10),
    ],
)
def test_two_learners_train_on_one_card(tmp_path, device, name, rule, value):
    options = sets(server__device=device, learner__device=device, learner__processes=2)
    options += sets(**{"stop__seconds": 60, f"stop__{rule}": value})
    command = [sys.executable, "-m", "asyncrl", "train", name, "--out", tmp_path, *options]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "restarting" not in log
    assert summary(tmp_path)["updates"] > 5
    assert summary(tmp_path)["stopped_by"] == rule
