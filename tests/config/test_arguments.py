"""Keyword arguments reach the user's code as they were given."""

import asyncio
import datetime
import fractions
import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from commands import run
from fakes import assert_same
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import asyncrl
from asyncrl.config.loading import text_of
from asyncrl.run.folder import config_text

DTYPES = st.sampled_from([bool, np.uint8, np.int64, np.float16, np.float32, np.float64, ">i4"])
LEAVES = (
    st.sampled_from([None, "none", b"\0a", Path("a/b"), datetime.date(2020, 1, 2), {1, 2}])
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats()
    | st.text("a.\n ", max_size=3)
    | arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=2))
    | st.sampled_from([np.float32(0.1), np.int64(3), np.bool(True)])
)
KEYS = st.integers(0, 3) | st.text("a.", max_size=3) | st.tuples(st.integers(0, 1))
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner)
)


def same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, dict):  # TOML puts a table's inner tables last.
        assert got.keys() == wanted.keys()
        for key in wanted:
            same(got[key], wanted[key])
    elif isinstance(wanted, list | tuple):
        for pair in zip(got, wanted, strict=True):
            same(*pair)
    else:
        assert_same(got, wanted)


def arguments(**given):
    return given


@given(VALUES, st.booleans())
def test_any_plain_value_survives_a_runs_folder(tmp_path_factory, value, is_override):
    table = {"env.kwargs.value": value} if is_override else {"env": {"kwargs": {"value": value}}}
    config = asyncrl.load_config(table, {"env.factory": arguments})
    path = tmp_path_factory.getbasetemp() / "config.toml"
    path.write_text(config_text(config))
    for one in (config, asyncrl.load_config(path)):
        same(one.make_env(), {"value": value})


def test_each_environment_gets_its_own_lists_and_arrays():
    config = asyncrl.load_config({"env": {"factory": arguments, "kwargs": {"a": [np.zeros(2)]}}})
    config.make_env()["a"][0] += 1
    assert not config.make_env()["a"][0].any()


@pytest.mark.parametrize("key", ["settings.network_kwargs", "env.kwargs"])
def test_an_override_is_merged_into_the_arguments(key):
    config = asyncrl.load_config(
        {key: {"shape": (1, 2), "rules": {"a.b": 1, "c": 2}}},
        {f"{key}.rules": {"c": None}, f"{key}.shape": {0: 1}},
    )
    found = config.env.kwargs or config.settings.network_kwargs
    assert found == {"shape": {0: 1}, "rules": {"a.b": 1, "c": None}}


def noting(path, **given):
    path.write_bytes(pickle.dumps(given))
    return gymnasium.make("CartPole-v1")


def test_an_object_reaches_each_process_and_must_be_given_again_later(tmp_path):
    given = {"share": fractions.Fraction(1, 3), "a.b": [range(3)], "size": (4, 3)}
    env = {"factory": noting, "kwargs": {"path": tmp_path / "got", **given}, "mode": "process"}
    config = asyncrl.load_config({"env": env, "stop.env_steps": 10, "rollout.concurrency": 1})
    asyncio.run(asyncrl.train(config, tmp_path / "run"))
    assert pickle.loads((tmp_path / "got").read_bytes()) == given
    with pytest.raises(asyncrl.ConfigError, match=r"env\.kwargs\.share was the Python object"):
        asyncrl.load_policy(tmp_path / "run")
    assert asyncrl.load_policy(tmp_path / "run", config=config)(np.zeros(4)) in (0, 1)


AGENT = """
import asyncrl, helper
requirements = asyncrl.Requirements(env=True, torch=False)
def setup(server, config): pass
async def play(client, config, actor): actor.report(steps=1)
async def evaluate(client, config, actor):
    await actor.env.reset()
    return helper.SCORE
"""


@pytest.mark.parametrize("out", ["runs/a", "../elsewhere"])
def test_a_run_finds_its_code_in_a_project_that_has_moved(tmp_path, out):
    old, new = tmp_path / "old", tmp_path / "new"
    files = {
        "agents/mine.py": AGENT,
        "lib/helper.py": "SCORE = 7",
        "plant.py": "import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')",
        "c.toml": 'agent = "agents/mine.py"\nimport_paths = [".", "lib"]\n'
        'env.factory = "plant:make"\nstop.env_steps = 1',
    }
    for name, text in files.items():
        (old / name).parent.mkdir(parents=True, exist_ok=True)
        (old / name).write_text(text)
    run("train", "c.toml", "--serial", "--out", out, cwd=old)
    old.rename(new)
    inside_out = out.startswith("runs")
    shown = run("eval", new / out, "--json", "--episodes", 1, cwd="/" if inside_out else new).out
    assert '"mean_return": 7.0' in shown


def test_a_dict_keeps_its_order_in_a_runs_config(tmp_path):
    given = {"z": {"y": {"b": 1}, "x": (2,), "w": 3}, "a": 2}
    config = asyncrl.load_config({"env": {"factory": arguments, "kwargs": given}})
    (tmp_path / "config.toml").write_text(text_of(config))
    assert repr(asyncrl.load_config(tmp_path / "config.toml").env.kwargs) == repr(given)
