"""`serve`, `rollout` and `learn`, each in a process of its own."""

import json
import signal

import numpy as np
import pytest
from commands import TOY, Command, checkpoints, metrics, run, sets, summary, toy_with
from fakes import free_address
from in_process import invoke

import asyncrl


def grows(command, folder, name):
    """Wait for the metric to pass its value of the next line."""
    lines = len(metrics(folder))
    command.until(lambda: len({line[name] for line in metrics(folder)[lines:]}) > 1)


@pytest.mark.timeout(300)
def test_serve_and_rollout_solve_cartpole_and_any_client_can_play_the_run(tmp_path):
    import gymnasium

    address = free_address()
    with (
        Command("rollout", "--workers", 2, "--connect", address.removeprefix("tcp://")) as workers,
        Command("serve", "--bind", address, "--out", tmp_path) as serve,
    ):
        serve.ends_with(0, 250)
        workers.ends_with(0)
    assert summary(tmp_path)["stopped_by"] == "mean_return"
    assert summary(tmp_path)["mean_return"] >= 475
    assert json.loads(invoke("eval", tmp_path, "--json", "--episodes", 10))["mean_return"] > 300
    before = checkpoints(tmp_path)
    with (
        Command("serve", "--trained", tmp_path, "--bind", address),
        asyncrl.connect_blocking(address) as client,
    ):
        greedy, env = client.model("policy").method("greedy"), gymnasium.make("CartPole-v1")
        observation, _ = env.reset(seed=0)
        for _ in range(150):
            observation, _, fallen, _, _ = env.step(greedy(observation))
            assert not fallen
        with pytest.raises(asyncrl.RequestError, match="only answers calls"):
            client.model("policy").publish(client.model("policy").weights()[0])
    assert checkpoints(tmp_path) == before


@pytest.mark.timeout(300)
def test_learner_replica_and_server_are_each_killed_and_the_rest_carry_on(tmp_path):
    address, second = free_address(), free_address()
    options = sets(stop__env_steps="none", checkpoint__every_seconds=0.2)
    serving = "serve", TOY, "--no-learner", "--bind", address, "--resume", tmp_path, *options
    learning = "learn", TOY, "--connect", address
    with (
        Command(*serving) as serve,
        Command("serve", TOY, "--follow", address, "--bind", second) as replica,
        Command("rollout", TOY, "--connect", address, "--connect", second) as workers,
    ):
        with Command(*learning), asyncrl.connect_blocking(second) as direct:
            serve.until(lambda: direct.stats()["keys"]["policy"]["rows"] > 100)
            serve.until(lambda: direct.model("policy")(np.zeros(1))[0] > 300)
        replica.signal_all(signal.SIGKILL)
        assert "imports" in run("rollout", "--connect", address, status=2).err
        with Command(*learning) as learner:
            grows(serve, tmp_path, "updates")
            serve.process.kill()
            with Command(*serving) as again:
                grows(again, tmp_path, "updates")
                again.process.terminate()
                again.ends_with(130)
            learner.ends_with(0)
        workers.ends_with(0)
    assert "restarting" not in workers.err
    assert asyncrl.load_checkpoint(tmp_path).store["run/kept/state"]["state"]["updates"] > 300


def test_a_frozen_learner_that_was_replaced_says_so_and_leaves_its_successor_alone(tmp_path):
    address = free_address()
    options = sets(stop__env_steps="none", server__session_timeout=2)
    serving = "serve", TOY, "--no-learner", "--bind", address, "--out", tmp_path, *options
    with (
        Command(*serving) as serve,
        Command("rollout", TOY, "--connect", address),
        Command("learn", TOY, "--connect", address) as first,
    ):
        grows(serve, tmp_path, "updates")
        first.signal_all(signal.SIGSTOP)
        serve.until(lambda: "a silent client's session ended" in serve.read())
        with Command("learn", TOY, "--connect", address) as second:
            serve.until(lambda: "a new learner replaces" in serve.read())
            first.signal_all(signal.SIGCONT)
            first.ends_with(1)
            grows(serve, tmp_path, "updates")
            serve.process.terminate()
            second.ends_with(0)
    assert "another learner has joined" in first.err
    assert "Traceback" not in first.err


def test_rollout_gives_up_on_an_absent_server():
    done = run("rollout", "--connect", free_address(), "--timeout", 0.5, status=1)
    assert "is a server running there?" in done.err


def test_a_worker_that_is_busy_when_the_run_ends_still_hears_of_it(tmp_path):
    busy_at_the_end = """
async def play(client, config, actor):
    actor.report(steps=1)
    await asyncio.sleep(0.01)
    if (HERE / "be busy").exists():
        (HERE / "be busy").unlink()
        while not (HERE / "run" / "summary.json").exists():
            time.sleep(0.01)
        time.sleep(1)
"""
    address, config = free_address(), toy_with(tmp_path, busy_at_the_end, stop__env_steps="none")
    serving = "serve", *config, "--no-learner", "--bind", address, "--out", tmp_path / "run"
    with (
        Command(*serving) as serve,
        Command("rollout", *config, "--connect", address, "--timeout", 20) as workers,
    ):
        serve.until(lambda: metrics(tmp_path / "run"))
        (tmp_path / "be busy").touch()
        serve.until(lambda: not (tmp_path / "be busy").exists())
        serve.process.terminate()
        serve.ends_with(130)
        workers.ends_with(0)


def test_the_roles_of_an_old_run_do_not_join_a_new_one_at_its_address(tmp_path):
    address, endless = free_address(), sets(stop__env_steps="none")
    serving = "serve", TOY, "--no-learner", "--bind", address, *endless, "--out"
    with (
        Command(*serving, tmp_path / "old") as old,
        Command("rollout", TOY, "--connect", address) as workers,
        Command("learn", TOY, "--connect", address) as learner,
        Command("serve", TOY, "--follow", address, "--bind", free_address()) as replica,
    ):
        replica.until(lambda: "serving" in replica.read())
        grows(old, tmp_path / "old", "updates")
        old.process.kill()
        with Command(*serving, tmp_path / "new"), asyncrl.connect_blocking(address) as client:
            for role in workers, learner, replica:
                role.ends_with(2)
                assert "start this program again to join the new one" in role.read()
            stats = client.stats()
    assert (stats["queues"]["episodes"]["size"], stats["keys"]["policy"]["version"]) == (0, 0)
    assert stats["keys"]["policy"]["rows"] == 0
