"""Values as a sweep in NumPy gives them."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from numpy.typing import NDArray

import asyncrl
from asyncrl.config.loading import config_from, text_of
from asyncrl.config.tables import from_table

SWEPT = {
    "agent": (np.str_("ppo"), "ppo"),
    "seed": (np.uint8(3), 3),
    "stop.env_steps": (np.float64(1e3), 1000),
    "stop.seconds": (np.array(2), 2.0),
    "stop.mean_return": (np.longdouble(2), 2.0),
    "env.mode": (np.str_("thread"), "thread"),
    "import_paths": ([Path("/a")], ["/a"]),
    "rollout.devices": (np.array(["cpu"]), ["cpu"]),
    "settings.anneal": (np.True_, True),
    "settings.learning_rate": (np.float32(0.25), 0.25),
    "settings.hidden": (np.array([8, 4]), [8, 4]),
}


def written(config):
    return text_of(config_from(tomllib.loads(text_of(config))))


def test_numpy_values_are_taken_in_overrides_and_on_a_config():
    plain = asyncrl.load_config("cartpole", {key: pair[1] for key, pair in SWEPT.items()})
    swept = asyncrl.load_config("cartpole", {key: pair[0] for key, pair in SWEPT.items()})
    assert repr(swept) == repr(plain)

    changed = asyncrl.load_config("cartpole")
    for key, (value, _) in SWEPT.items():
        *tables, name = key.split(".")
        setattr(functools.reduce(getattr, tables, changed), name, value)
    assert written(changed) == text_of(plain)


def test_an_agent_without_a_settings_class_takes_them_too(tmp_path):
    (agent := tmp_path / "bare.py").write_text(
        "from asyncrl.agents.ppo import play_together, setup"
    )
    config = config_from({"agent": str(agent)})
    config.settings.sizes = np.int64(1), np.arange(2)
    assert tomllib.loads(text_of(config))["settings"] == {"sizes": [1, [0, 1]]}


@pytest.mark.parametrize("value", [np.float64("nan"), np.float32(1.5), np.array([0.1, 0.2])])
def test_they_are_checked_like_any_other(value):
    with pytest.raises(asyncrl.ConfigError, match=r"settings\.gamma"):
        asyncrl.load_config("cartpole", {"settings.gamma": value})


def test_a_setting_that_is_an_array_is_not_taken_for_a_shape():
    @dataclass
    class Settings:
        bare: np.ndarray
        typed: NDArray[np.int64]

    settings = from_table(Settings, {"bare": np.array([2, 3]), "typed": [4]})
    assert (settings.bare.tolist(), settings.typed.tolist()) == ([2, 3], [4])
