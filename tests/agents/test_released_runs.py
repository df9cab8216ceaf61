"""The run folders that earlier releases wrote. `fixtures/make_runs.py` makes them."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from commands import checkpoints, sets, summary
from in_process import invoke
from stored_runs import ANSWERS, answers_of

import asyncrl
from asyncrl.learner.kept import state_of
from asyncrl.nests.nest import leaves, snapshot
from asyncrl.run.folder import run_config, trained

FIXTURES = Path(__file__).parents[1] / "fixtures"
FOLDERS = [FIXTURES / "format-1", *sorted(FIXTURES.glob("format-1-*/*"))]
each_folder = pytest.mark.parametrize(
    "fixture", FOLDERS, ids=lambda folder: str(folder.relative_to(FIXTURES))
)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def check_answers(folder):
    recorded = asyncrl.from_bytes((folder / ANSWERS).read_bytes())
    answers = answers_of(folder, recorded["questions"])
    for got, wanted in zip(leaves(answers), leaves(recorded["answers"]), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


@each_folder
def test_a_stored_run_gives_its_recorded_answers_and_is_left_as_it_was(tmp_path, fixture):
    folder = shutil.copytree(fixture, tmp_path / "run")
    before = files_in(folder)
    check_answers(folder)
    assert files_in(folder) == before


@pytest.mark.parametrize(
    ("name", "table", "line"),
    [
        ("ppo-cube", "[env]", 'channel_axis = "auto"'),
        ("ppo-cube", "[env]", "scale_wide_actions = true"),
        ("ppo-ignored-masks", "[settings]", "masks = true"),
        ("dqn-ignored-masks", "[settings]", "masks = true"),
    ],
)
def test_the_answers_depend_on_each_key_that_the_migration_fills_in(tmp_path, name, table, line):
    folder = shutil.copytree(FIXTURES / "format-1-agents" / name, tmp_path / "run")
    config = folder / "config.toml"
    config.write_text(config.read_text().replace(table, f"{table}\n{line}"))
    with pytest.raises((AssertionError, asyncrl.CheckpointError), match=r"Not equal|do not fit"):
        check_answers(folder)


@each_folder
def test_a_stored_run_restores_all_that_it_kept_and_goes_on_in_the_new_format(tmp_path, fixture):
    folder = shutil.copytree(fixture, tmp_path / "run")
    before, stored, restored = summary(folder), asyncrl.load_checkpoint(folder).store, {}
    keep = asyncrl.Learner.keep

    async def keep_and_look(learner, **objects):
        await keep(learner, **objects)
        for name, kept in objects.items():
            restored[f"run/kept/{name}"] = snapshot(state_of(name, kept)["state"])

    more = sets(stop__env_steps=before["env_steps"] + 100)
    with mock.patch.object(asyncrl.Learner, "keep", keep_and_look):
        invoke("train", "--serial", "--resume", folder, *more)

    assert restored.keys() >= {key for key in stored if key.startswith("run/kept/")} != set()
    for key in restored.keys() & stored.keys():
        now, then = restored[key], stored[key]["state"]
        if isinstance(then, dict):  # An agent may keep more than it did.
            now = {name: now[name] for name in then}
        for got, wanted in zip(leaves(now), leaves(then), strict=True):
            np.testing.assert_array_equal(got, wanted)
    for counter in ("updates", "episodes", "version"):
        assert summary(folder)[counter] > before[counter]
    assert (folder / "config.toml").read_text().startswith("# asyncrl run, format 2\n")
    assert json.loads((checkpoints(folder)[-1] / "manifest.json").read_text())["format"] == 2


def test_a_stored_league_is_rated():
    folder = FIXTURES / "format-1-e73920b/selfplay-league"
    champions = sorted(int(path.stem) for path in (folder / "champions").iterdir())
    assert len(champions) > 1
    rated = json.loads(invoke("rate", folder, "--json", "--games", 2))["ratings"]
    assert [champion["version"] for champion in rated] == champions


@pytest.mark.parametrize("name", ["ppo-cube", "ppo-ignored-masks"])
def test_a_config_from_python_reads_a_stored_runs_weights_as_that_run_did(name):
    folder = FIXTURES / "format-1-agents" / name
    given = run_config(folder)
    given.env.channel_axis, given.env.scale_wide_actions, given.settings.masks = "auto", True, True
    config, _ = trained(folder, {}, best=False, given=given)
    assert (config.env.channel_axis, config.env.scale_wide_actions) == ("shorter", False)
    assert not config.settings.masks
