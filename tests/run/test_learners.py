"""Several learners in real processes, and learners that die: 50 times with `--long`."""

import contextlib
import itertools
import json
import os
import random
import signal
import sys
from pathlib import Path

import psutil
import pytest
from commands import TOY, Command, checkpoints, metrics, run, sets, summary, toy_with
from fakes import free_address

import asyncrl

MOMENTS = "all-reduce", "commit", "report"


def ranked(folder, processes, **changes):
    agent = Path(TOY).with_name("ranked_agent.py")
    usual = {"agent": agent, "settings__folder": folder, "stop__env_steps": "none"}
    return TOY, *sets(**usual | changes, learner__processes=processes)


def starts(folder, ranks):
    return [json.loads((folder / f"rank-{rank}").read_text()) for rank in range(ranks)]


def checked_updates(path):
    """The count of updates in a checkpoint, all of whose parts must agree on it."""
    checkpoint = asyncrl.load_checkpoint(path)
    updates = checkpoint.store["run/progress"]["updates"]
    values = pytest.approx(updates * (updates + 1) / 2, abs=0.01, rel=1e-12)
    assert checkpoint.weights["policy"]["values"] == values, path
    assert -checkpoint.weights["target"]["values"] == values, path
    if updates:
        names = "network", "optimiser", "counters"
        network, optimiser, counters = (checkpoint.store[f"run/kept/{n}"]["state"] for n in names)
        assert network["values"] == values, path
        assert optimiser["state"][0]["momentum_buffer"] == pytest.approx(-updates), path
        assert counters == {"updates": updates}, path
    return updates


def updates_in(folder):
    return metrics(folder)[-1]["updates"] if metrics(folder) else 0


def test_ranks_start_alike_pause_and_stop_together_and_resume_in_another_number(tmp_path):
    folder = tmp_path / "run"
    pausing = {"eval__every_steps": 100, "eval__episodes": 2, "eval__pause": "true"}
    with Command("train", *ranked(tmp_path, 3, **pausing), "--out", folder) as train:
        train.until(lambda: updates_in(folder) > 100)
        listening = [
            one.laddr.ip
            for rank in range(3)
            for one in psutil.Process(train.child(f"learner {rank}")).net_connections()
            if one.status == psutil.CONN_LISTEN
        ]
        assert set(listening) == {"127.0.0.1"}
        train.signal_all(signal.SIGTERM)  # as a scheduler does
        train.ends_with(130)
    assert "restarting name='learner" not in train.err
    updates = checked_updates(folder)
    assert summary(folder)["updates"] == summary(folder)["version"] == updates
    assert any(line.get("rank") == pytest.approx(1, abs=0.2) for line in metrics(folder))
    first = starts(tmp_path, 3)
    assert [one["own"] for one in first] == [0, 0, 0]
    assert len({draw for one in first for draw in one["draws"]}) == 9

    more = sets(learner__processes=2, stop__env_steps=summary(folder)["env_steps"] + 200)
    run("train", "--resume", folder, *more)
    assert checked_updates(folder) == summary(folder)["updates"] > updates
    second = starts(tmp_path, 2)
    assert [one["updates"] for one in second] == [updates, updates]
    assert len({draw for one in second for draw in one["draws"]}) == 6


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("ranks", [1, 2])
def test_every_checkpoint_is_one_moment_whichever_rank_is_killed_or_frozen(
    tmp_path, request, ranks
):
    dice, folder = random.Random(0), tmp_path / "run"
    plan = list(zip(itertools.cycle(MOMENTS), [signal.SIGKILL, signal.SIGSTOP] * 25))
    plan = plan if request.config.option.long and ranks > 1 else plan[: ranks + 1]
    config = ranked(tmp_path, ranks, checkpoint__every_seconds=0.2, server__session_timeout=3)
    with Command("train", *config, "--out", folder) as train:

        def learns_on(lost):
            def has_started_again():
                with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
                    return not lost & {one["pid"] for one in starts(tmp_path, ranks)}

            train.until(has_started_again)
            assert not lost & train.family().keys()
            begun_at = starts(tmp_path, 1)[0]["updates"]
            train.until(lambda: checkpoints(folder) and checked_updates(folder) > begun_at + 30)

        learns_on(set())
        others = train.child("server"), train.child("worker 0")
        for moment, number in plan:
            pids = {one["pid"] for one in starts(tmp_path, ranks)}
            trap = [dice.randrange(ranks), number, dice.choice([0, dice.uniform(0, 0.002)])]
            (tmp_path / "trap").write_text(json.dumps(trap))
            (tmp_path / "trap").rename(tmp_path / f"trap-{moment}")
            learns_on(pids)
        assert others == (train.child("server"), train.child("worker 0"))
        train.process.terminate()
        train.ends_with(130)
    every = {path.name: path for path in [*(tmp_path / "copies").glob("0*"), *checkpoints(folder)]}
    assert sorted(map(int, every)) == list(range(1, len(every) + 1))
    updates = [checked_updates(every[name]) for name in sorted(every)]
    assert updates == sorted(updates)
    assert train.err.count("restarting") == len(plan)
    print(f"{len(plan)} kills and freezes, {len(updates)} checkpoints, {updates[-1]} updates")


def test_a_rank_that_keeps_failing_ends_the_run_with_its_own_traceback(tmp_path):
    config = ranked(tmp_path, 2, settings__mistake="raises")
    train = run("train", *config, "--out", tmp_path / "run", status=1)
    last = train.err.rpartition("keeps dying")[2]
    assert "learner 1 failed" in last
    assert "ZeroDivisionError: broken update" in last
    assert checked_updates(tmp_path / "run") >= 3


def test_a_rank_that_hangs_has_the_group_started_again(tmp_path):
    changes = {"server__stall_seconds": 0.7, "server__session_timeout": 3, "stop__env_steps": 300}
    config = ranked(tmp_path, 2, settings__mistake="hangs", **changes)
    train = run("train", *config, "--out", tmp_path / "run")
    assert "ranked_agent.py" in train.err.partition("leaves its group")[2]
    assert checked_updates(tmp_path / "run") > 100


UNEVEN = """
import torch
async def learn(client, config, learner):
    await client.model("policy").publish({"updates": np.array([float(learner.rank)])})
    await learner.report()
    while True:
        await client.queue("episodes").get()
        %s
        torch.distributed.barrier()
        await learner.report()
"""


@pytest.mark.parametrize("rank", [0, 1])
def test_all_ranks_end_when_one_returns_even_if_they_wait_for_it_in_a_collective(tmp_path, rank):
    code = UNEVEN % f"if learner.rank == {rank}: return"
    config = toy_with(tmp_path, code, learner__processes=2, stop__env_steps="none")
    assert "restarting" not in run("train", *config, "--out", tmp_path / "run").err
    assert summary(tmp_path / "run")["stopped_by"] == "learner"
    assert asyncrl.load_checkpoint(tmp_path / "run").weights["policy"]["updates"] == 0


def test_a_rank_that_has_not_heard_of_a_stop_ends_at_the_same_report(tmp_path):
    code = f"""
async def learn(client, config, learner):
    await learner.report()
    await learner.report()
    if learner.rank == 0:  # The other rank is in its third report before the stop comes.
        await asyncio.sleep(0.5)
        await learner.stop_run()
        await asyncio.sleep(0.5)
    await learner.report()
    open("{tmp_path}/went on", "w").close()
"""
    config = toy_with(tmp_path, code, learner__processes=2, stop__env_steps="none")
    assert "restarting" not in run("train", *config, "--out", tmp_path / "run").err
    assert summary(tmp_path / "run")["updates"] == 3
    assert not (tmp_path / "went on").exists()


def test_ranks_that_do_not_merge_their_gradients_are_refused(tmp_path):
    code = """
import torch
async def learn(client, config, learner):
    await learner.keep(net=(net := torch.nn.Linear(2, 2)))
    await learner.report()
    while True:
        net.weight.data += 0.01 * torch.randn(2, 2)
        await learner.report()
"""
    config = toy_with(tmp_path, code, learner__processes=2)
    train = run("train", *config, "--out", tmp_path / "run", status=2)
    assert "different weights in 'net'" in train.err


def test_a_learner_that_keeps_nothing_does_not_start_again_over_its_trained_weights(tmp_path):
    code = """
import signal
async def learn(client, config, learner):
    for updates in (0.0, 7.0):
        await client.model("policy").publish({"updates": np.array([updates])})
    await learner.report()
    await asyncio.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)
"""
    train = run("train", *toy_with(tmp_path, code), "--out", tmp_path / "run", status=1)
    assert "never calls learner.keep" in train.err
    assert asyncrl.load_checkpoint(tmp_path / "run").weights["policy"]["updates"] == 7


def test_ranks_that_make_different_calls_are_told_so(tmp_path):
    code = UNEVEN % "await (learner.gather() if learner.rank else learner.report())"
    config = toy_with(tmp_path, code, learner__processes=2)
    train = run("train", *config, "--out", tmp_path / "run", status=2)
    assert "rank 0 reports, rank 1 gathers" in train.err


def test_a_rank_may_wait_in_a_collective_for_longer_than_a_session_lasts(tmp_path):
    code = """
import torch
async def learn(client, config, learner):
    await asyncio.sleep(5 * learner.rank)
    torch.distributed.barrier()
    await learner.report()
"""
    changes = {"learner__processes": 2, "server__session_timeout": 2, "stop__env_steps": "none"}
    train = run("train", *toy_with(tmp_path, code, **changes), "--out", tmp_path / "run")
    assert summary(tmp_path / "run")["updates"] == 1
    assert "restarting" not in train.err


def test_one_learner_imports_and_starts_nothing_of_a_group(tmp_path):
    code = """
import sys, threading
async def learn(client, config, learner):
    assert await learner.gather("alone") == ["alone"]
    await learner.report()
    assert not {"torch", "asyncrl.run.roles.distributed"} & sys.modules.keys()
    assert not [one for one in threading.enumerate() if one.name.endswith(("pulse", "ranks"))]
"""
    run("train", *toy_with(tmp_path, code, stop__env_steps="none"), "--out", tmp_path / "run")
    assert summary(tmp_path / "run")["stopped_by"] == "learner"


def alive_under(pid):
    alive = []
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            alive += [child] * (child.status() != psutil.STATUS_ZOMBIE)
    return alive


def test_ranks_under_torchrun_keep_the_batch_size_and_outlive_a_freeze(tmp_path):
    folder, address = tmp_path / "run", free_address()
    options = sets(stop__mean_return="none", server__session_timeout=3, settings__epochs=1)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    torchrun += ["--max-restarts=1", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_address().rpartition(':')[2]}", "-m", "asyncrl"]
    with (
        Command(
            "serve", "cartpole", *options, "--no-learner", "--bind", address, "--out", folder
        ) as serve,
        Command("rollout", "--connect", address) as rollout,
        Command("learn", "--connect", address, program=torchrun) as learn,
    ):
        serve.until(lambda: updates_in(folder) > 20)
        line = metrics(folder)[-1]
        assert line["env_steps"] - line["dropped_steps"] < 1024 * 1.3 * line["updates"]
        frozen = alive_under(learn.process.pid)[-1]
        try:
            os.kill(frozen.pid, signal.SIGSTOP)
            learn.until(lambda: "has been silent" in learn.read())
            learn.until(lambda: alive_under(learn.process.pid) == [frozen])
        finally:
            frozen.kill()  # torchrun would, after 30 seconds.
        serve.until(lambda: "replaces the last one" in serve.read())
        before = updates_in(folder)
        serve.until(lambda: updates_in(folder) > before + 5)
        serve.process.terminate()
        serve.ends_with(130)
        learn.ends_with(0)
        rollout.ends_with(0)
