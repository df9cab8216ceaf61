"""Common mistakes in an agent get a message that says what to do."""

import subprocess
from pathlib import Path

import pytest
from commands import Command, run, sets

import asyncrl
from asyncrl.errors import raised_by
from asyncrl.reports import Tally

CARELESS = Path(__file__).with_name("careless.toml")
FIX = "put `await` before"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_breakpoint_in_a_worker_names_serial():
    error = run("train", CARELESS, *sets(settings__mistake="breakpoint"), status=1).err
    assert "use `asyncrl train --serial`" in error
    assert "in play" in error


def test_a_breakpoint_prompts_under_serial():
    options = "--serial", *sets(settings__mistake="breakpoint")
    with Command("train", CARELESS, *options, stdin=subprocess.PIPE) as train:
        train.process.communicate(b"p actor.id + 4711\nconfig.settings.mistake = ''\nc\n", 100)
        train.ends_with(0)
    assert "(Pdb) 4711" in train.out


def test_a_call_that_is_never_awaited_is_named_once():
    options = sets(settings__mistake="dropped", eval__pause="true")
    lines = run("train", CARELESS, "--serial", *options).err.splitlines()
    (warning,) = [line for line in lines if FIX in line]
    assert 'client.queue("items").put(1)' in warning
    assert sum("eval.pause does nothing" in line for line in lines) == 1


def test_a_coroutine_as_an_argument_is_named_with_its_line():
    error = run("train", CARELESS, "--serial", *sets(settings__mistake="argument"), status=1).err
    assert f"RequestError: a coroutine was used in place of its result; {FIX}" in error
    assert "in play" in error


async def test_a_coroutine_as_an_action_is_refused(client):
    actor = asyncrl.Actor(0, asyncrl.load_config(CARELESS), Tally())
    await actor.env.reset()
    action = client.store.get("action", 0)
    with pytest.raises(TypeError, match=FIX):
        await actor.env.step(action)
    action.close()


@pytest.mark.parametrize(
    "misuse", ["a, b = it", "it[0]", "it.argmax()", "float(it)", "it + 1", "f(*it)", "f(it, 'x')"]
)
async def test_a_traceback_from_a_misused_coroutine_ends_with_the_fix(client, misuse):
    it = client.store.get("value", 0)
    with pytest.raises((TypeError, AttributeError)) as raised:
        exec(misuse, {"it": it, "f": open})
    it.close()
    assert FIX in str(raised_by("it", raised.value)).splitlines()[-1]
    assert FIX not in str(raised_by("it", TypeError("another mistake")))
