"""`asyncrl train`, and how it ends."""

import asyncio
import os
import pty
import re
import signal
import tomllib

import pytest
from commands import TOY, Command, checkpoints, evaluate, metrics, run, sets, summary
from fakes import until

import asyncrl

FOR_EVER = sets(stop__env_steps="none")


def test_a_one_file_agent_trains_and_is_evaluated_from_another_folder(tmp_path):
    folder = tmp_path / "rün 1"
    done = run("train", TOY, "--out", folder, *sets(seed=3, rollout__roles__tick=1))
    figures, last = summary(folder), asyncrl.load_checkpoint(folder)
    assert figures["stopped_by"] == "env_steps"
    assert 0 <= figures["env_steps"] - 5 * figures["episodes"] <= 5 * 4
    assert figures["env_steps"] == metrics(folder)[-1]["env_steps"] >= 2000
    assert figures["version"] == last.versions["policy"]
    assert last.store["ticks"] > 0
    assert tomllib.loads((folder / "config.toml").read_text())["seed"] == 3
    assert "progress" in done.err
    assert "\x1b" not in done.err
    assert evaluate(folder, "--episodes", 3) == {
        "episodes": 3,
        "mean_return": 5 * last.weights["policy"]["updates"].item(),
        "std_return": 0,
        "version": figures["version"],
    }
    assert "holds a run already" in run("train", TOY, "--out", folder, status=2).err
    assert summary(folder) == figures


@pytest.mark.parametrize("part", ["setup", "play", "learn", "later"])
def test_a_process_that_fails_ends_the_run_with_its_traceback(tmp_path, part):
    done = run("train", TOY, "--out", tmp_path, *FOR_EVER, *sets(settings__fail=part), status=1)
    assert f"ZeroDivisionError: broken {part}" in done.err
    assert "in _fail_in" in done.err
    assert "\x1b" not in done.err
    assert ("keeps dying" in done.err) == (part == "later")
    if part == "later":  # The learner had the time to save.
        last = asyncrl.load_checkpoint(tmp_path)
        assert last.store["run/kept/state"]["state"]["updates"] == last.weights["policy"]["updates"]


@pytest.mark.parametrize("part", ["play", "learn"])
def test_a_stray_cancellation_is_a_failure(tmp_path, part):
    options = sets(settings__fail=f"cancel {part}")
    assert "in _fail_in" in run("train", TOY, "--out", tmp_path, *options, status=1).err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_writes_a_checkpoint_and_leaves_no_process(tmp_path, number):
    with Command("train", TOY, "--out", tmp_path, *FOR_EVER) as train:
        train.until(lambda: any(line["updates"] for line in metrics(tmp_path)))
        assert "in use" in run("train", "--resume", tmp_path, status=2).err
        train.signal_all(number)
        train.ends_with(130)
    last = asyncrl.load_checkpoint(tmp_path)
    assert summary(tmp_path)["stopped_by"] == "interrupt"
    assert last.store["run/kept/state"]["state"]["updates"] == last.weights["policy"]["updates"]
    assert "Traceback" not in train.err


def test_ctrl_c_during_start_up_leaves_no_process(tmp_path):
    with Command("train", TOY, "--out", tmp_path) as train:
        train.until(lambda: len(train.family()) == 4)
        train.signal_all(signal.SIGINT)
        train.ends_with(130)
    assert "Traceback" not in train.err


def test_a_killed_worker_is_replaced_and_a_killed_parent_leaves_no_process(tmp_path):
    with Command("train", TOY, "--out", tmp_path, *FOR_EVER) as train:
        train.until(lambda: metrics(tmp_path))
        os.kill(train.child("worker 0"), signal.SIGKILL)
        train.until(lambda: "restarting name='worker 0'" in train.read())
        lines = len(metrics(tmp_path))
        train.until(
            lambda: any(line["steps_per_second"] for line in metrics(tmp_path)[lines + 1 :])
        )
        train.process.kill()
        train.ends_with(-signal.SIGKILL)


def test_a_terminal_gets_a_live_panel(tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    options = sets(stop__env_steps="none", stop__seconds=60, settings__learn_seconds=0.2)
    shown = ""
    with Command("train", TOY, "--out", tmp_path, *options, stderr=theirs, env=environment):
        while "The learner is the bottleneck" not in shown:
            shown += os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours)
    os.close(theirs)
    assert shown.count(" steps (") >= 2
    assert "\x1b[J" in shown
    assert "progress" not in shown
    assert re.search(r"done .*─+ +\d+%  (1:00|0:\d\d) left", shown)


def test_local_inference_runs_in_each_worker_and_follows_the_learner(tmp_path):
    options = sets(rollout__inference="local", stop__env_steps="none", stop__mean_return=1000)
    run("train", TOY, "--out", tmp_path, *options, *sets(rollout__devices='["cpu"]'))
    assert summary(tmp_path)["stopped_by"] == "mean_return"
    assert summary(tmp_path)["mean_return"] >= 1000
    assert max(line.get("local", 0) for line in metrics(tmp_path)) > 0.9


async def test_train_from_python_returns_the_summary_and_stops_cleanly_when_cancelled(tmp_path):
    config = asyncrl.load_config(TOY, {"stop.env_steps": 500})
    assert await asyncrl.train(config, out=tmp_path / "a") == summary(tmp_path / "a")
    config.stop.env_steps = None
    training = asyncio.create_task(asyncrl.train(config, out=tmp_path / "b"))
    await until(lambda: metrics(tmp_path / "b"), 90)
    training.cancel()
    with pytest.raises(asyncio.CancelledError):
        await training
    assert summary(tmp_path / "b")["stopped_by"] == "interrupt"
    assert checkpoints(tmp_path / "b")
