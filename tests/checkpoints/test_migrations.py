"""Reading earlier formats. `agents/test_released_runs.py` opens and resumes whole runs."""

import shutil
from pathlib import Path

import pytest
import torch
from commands import sets, summary
from in_process import invoke

import asyncrl
from asyncrl.checkpoints.migrations import migrate_store
from asyncrl.learner.kept import Kept
from asyncrl.nests.nest import snapshot

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIRST = FIXTURES / "format-1-agents/ppo-cube"
"""Its config lacks the keys that came later in format 1."""
LAST = FIXTURES / "format-1-e73920b/ppo-cube"


def meaning_of(path, overrides=None):
    config = asyncrl.load_config(path, overrides)
    return config.env.channel_axis, config.env.scale_wide_actions, config.settings.masks


def with_first_line(line, folder, tmp_path):
    _, _, rest = (folder / "config.toml").read_text().partition("\n")
    (tmp_path / "config.toml").write_text(f"{line}\n{rest}")
    return tmp_path / "config.toml"


def test_absent_keys_get_what_they_meant_and_recorded_ones_stay():
    assert meaning_of(FIRST / "config.toml") == ("shorter", False, False)
    assert meaning_of(LAST / "config.toml") == ("auto", True, True)


def test_earlier_weights_see_their_images_unpadded():
    assert not asyncrl.load_config(LAST / "config.toml").env.pad_images


def test_an_override_counts_over_the_migration():
    assert meaning_of(FIRST / "config.toml", {"settings.masks": True}) == ("shorter", False, True)


@pytest.mark.parametrize("line", ["# asyncrl run, format 2", "# My own config"])
def test_elsewhere_an_absent_key_has_its_default(tmp_path, line):
    assert meaning_of(with_first_line(line, FIRST, tmp_path)) == ("auto", True, True)


@pytest.mark.parametrize(
    ("agent", "key", "earlier", "now"),
    [
        ("selfplay", "against", "length", "replies"),
        ("pathplan", "view", "whole", "local"),
        ("dqn", "epsilon_over", "worker", "run"),
        ("efficientzero", "temperature_by", "episode", "move"),
        ("efficientzero", "first_priority", "error", "highest"),
        ("efficientzero", "masks", False, True),
    ],
)
def test_a_changed_default_leaves_earlier_runs_as_they_were(tmp_path, agent, key, earlier, now):
    path = tmp_path / "config.toml"
    for first_line, expected in [("# asyncrl run, format 1", earlier), ("# My own config", now)]:
        path.write_text(f'{first_line}\nagent = "{agent}"\n[env]\nid = "CartPole-v1"\n')
        assert getattr(asyncrl.load_config(path).settings, key) == expected


def test_a_resume_records_what_the_absent_keys_meant(tmp_path):
    folder = shutil.copytree(FIRST, tmp_path / "run")
    more = sets(stop__env_steps=summary(folder)["env_steps"] + 50)
    invoke("train", "--serial", "--resume", folder, *more)
    assert "format 2" in (folder / "config.toml").read_text()
    assert meaning_of(folder / "config.toml") == ("shorter", False, False)


def test_a_removed_key_is_refused_in_a_users_config(tmp_path):
    with pytest.raises(asyncrl.ConfigError, match="try_one_core"):
        asyncrl.load_config(with_first_line("# My own config", LAST, tmp_path))


@pytest.mark.parametrize(
    ("written", "error"),
    [("3", "has format 3, .* reads formats 1 to 2; upgrade"), ("two", "must end in a number")],
)
def test_a_run_of_an_unknown_format_is_refused(tmp_path, written, error):
    with_first_line(f"# asyncrl run, format {written}", LAST, tmp_path)
    with pytest.raises(asyncrl.ConfigError, match=error):
        asyncrl.load_policy(tmp_path)


def test_a_stored_table_that_is_no_table_gets_the_ordinary_error(tmp_path):
    (tmp_path / "config.toml").write_text("# asyncrl run, format 1\nenv = 3\nrollout = 4\n")
    with pytest.raises(asyncrl.ConfigError, match="env"):
        asyncrl.load_config(tmp_path / "config.toml")


def test_an_optimiser_whose_settings_were_not_recorded_keeps_its_saved_rate():
    first, resumed = (torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1) for _ in "ab")
    first.param_groups[0]["lr"] = 0.02
    state = snapshot(Kept("optimizer", first).state())
    saved = {field: state[field] for field in ("state", "tensors", "module")}
    store = {"run/kept/optimizer": saved, "mine": {"state": 1}}
    migrate_store(store, 1)
    Kept("optimizer", resumed).restore(saved, lambda: "cpu")
    assert resumed.param_groups[0]["lr"] == 0.02
    assert store["mine"] == {"state": 1}
