"""The run folders that earlier releases wrote, one for each of the agents' networks."""

import shutil
from pathlib import Path
from unittest import mock

import lifecycle
import numpy as np
import pytest
from commands import summary

import asyncrl
from asyncrl.agent.kept import state_of
from asyncrl.nests.nest import leaves, snapshot
from asyncrl.run.folder import run_config

TESTS = Path(__file__).parents[1]
FOLDERS = sorted((TESTS / "fixtures/format-1-agents").iterdir())


@pytest.mark.parametrize("fixture", FOLDERS, ids=lambda folder: folder.name)
def test_a_format_1_run_restores_all_that_it_kept_and_goes_on(tmp_path, fixture):
    folder = shutil.copytree(fixture, tmp_path / "run")
    before, stored, restored = summary(folder), asyncrl.load_checkpoint(folder).store, {}
    keep = asyncrl.Learner.keep

    async def keep_and_look(learner, **objects):
        await keep(learner, **objects)
        for name, kept in objects.items():
            restored[f"run/kept/{name}"] = snapshot(state_of(name, kept)["state"])

    overrides = {"stop.env_steps": before["env_steps"] + 60, "import_paths": [str(TESTS)]}
    with mock.patch.object(asyncrl.Learner, "keep", keep_and_look):
        after = lifecycle.train(run_config(folder, overrides), folder)
    assert restored.keys() >= {key for key in stored if key.startswith("run/kept/")} != set()
    for key in restored.keys() & stored.keys():
        for got, wanted in zip(leaves(restored[key]), leaves(stored[key]["state"]), strict=True):
            np.testing.assert_array_equal(got, wanted)
    assert after["updates"] > before["updates"]
