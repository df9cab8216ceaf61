"""Environments that block, await, hang or fail."""

import asyncio

import numpy as np
import pytest
import torch
from fakes import Scale, factor

import asyncrl
from asyncrl.learner.kept import state_of
from asyncrl.reports import Tally


def actors(mode, count=1):
    config, tally = asyncrl.Config(), Tally()
    config.env.factory = f"fakes:{'Awaited' if mode == 'async' else 'Moody'}"
    config.env.mode, config.env.timeout = mode.replace("async", "inline"), 1.0
    return tally, *(asyncrl.Actor(number, config, tally).env for number in range(count))


@pytest.mark.parametrize("mode", ["inline", "thread", "async"])
async def test_a_failing_environment_is_logged_counted_and_remade(mode, caplog):
    tally, env = actors(mode)
    seeds = set()
    for action, cause in [
        ("raise", "broke"),
        ("nan", "holds NaN"),
        ("nan reward", "reward is nan"),
    ]:
        seeds.add((await env.reset())[1]["seed"])
        await env.step("end")
        await env.reset()
        with pytest.raises(asyncrl.EnvironmentFailed, match=cause):
            await env.step(action)
        assert cause in caplog.text
    assert (tally.env_errors, tally.returns, len(seeds)) == (3, [1, 1, 1], 3)
    with pytest.raises(RuntimeError, match="failed 5 times in a row"):
        for _ in range(4):
            await env.reset()
            with pytest.raises(asyncrl.EnvironmentFailed):
                await env.step("raise")


@pytest.mark.parametrize("mode", ["thread", "process", "async"])
async def test_a_stuck_environment_holds_up_no_other_and_times_out(mode):
    tally, stuck, other = actors(mode, 2)
    await asyncio.gather(stuck.reset(), other.reset())
    hanging = asyncio.create_task(stuck.step("hang"))
    for _ in range(20):
        await other.step("go")
    assert not hanging.done()
    with pytest.raises(asyncrl.EnvironmentFailed, match=r"over env\.timeout"):
        await hanging
    if mode == "process":
        with pytest.raises(asyncrl.EnvironmentFailed, match="ended with status 3"):
            await other.step("exit")
    await other.close()
    assert tally.steps == 20


@pytest.mark.parametrize("value", [np.nan, np.inf])
async def test_a_diverged_learner_publishes_nothing(server, client, value):
    server.bind("f", Scale(2))
    server.bind("mask", Scale(-np.inf))
    with pytest.raises(asyncrl.RequestError, match="may have diverged"):
        await client.model("f").publish(factor(value))
    assert await client.model("f").stamped(1.0) == (2, 0)
    assert await client.model("mask").publish(factor(-np.inf)) == 1


def test_a_diverged_learner_saves_nothing():
    net = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(net.bias, np.nan)
    with pytest.raises(asyncrl.RunError, match="net holds NaN"):
        state_of("net", net)
