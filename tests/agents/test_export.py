"""An exported policy gives, in onnxruntime, the actions that the served one does."""

from pathlib import Path

import lifecycle
import pytest
import test_ppo
import torch
from commands import run
from in_process import invoke

import asyncrl
from asyncrl.run.export import export_policy

FIXTURES = Path(__file__).parents[1] / "fixtures"


def random_run(case):
    config = test_ppo.config_for("Strict", case=case)
    config.server.device = "cpu"
    network = test_ppo.network_of(config)
    torch.nn.init.normal_(network.actor[-1].weight)
    torch.nn.init.normal_(network.encoder.moments.mean)
    weights = {name: value.numpy() for name, value in network.state_dict().items()}
    return config, asyncrl.Checkpoint({"policy": weights}, {"policy": 1}, {})


@pytest.mark.parametrize("case", [0, 2, 3, 5, 6, 8, 9])
async def test_every_fixed_space_is_exported(tmp_path, case):
    config, checkpoint = random_run(case)
    await lifecycle.check_export(config, checkpoint, tmp_path)


def test_a_space_of_varying_size_is_refused_by_name(tmp_path):
    with pytest.raises(asyncrl.ConfigError, match="observation is of Sequence"):
        export_policy(*random_run(10), tmp_path / "policy.onnx")


def test_the_command_exports_a_released_run_and_names_an_agent_that_it_cannot(tmp_path):
    out = tmp_path / "policy.onnx"
    assert run("export", FIXTURES / "format-1", "--best", "--out", out).err == ""
    assert lifecycle.run_onnx(out, {"observation": torch.zeros(3, 10, 5).numpy()}).shape == (3,)
    with pytest.raises(asyncrl.ConfigError, match="'pathplan' defines no `exportable`"):
        invoke("export", FIXTURES / "format-1-agents/pathplan", "--out", out)
