"""A simulator that calls the agent behaves as a Gymnasium environment."""

import gc
import threading
import traceback
from pathlib import Path

import greenlet
import gymnasium
import numpy as np
import pytest
import simpy
from commands import run, sets, summary
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import asyncrl

EXAMPLES = Path(__file__).parents[2] / "examples"
NUMBERS = spaces.Discrete(100)


def env_of(simulate):
    return asyncrl.CallbackEnv(simulate, NUMBERS, NUMBERS)


def echo(decide, rng):
    first = decide(int(rng.integers(100)))
    return decide(first, reward=0.5, hours=2)


def test_gymnasiums_checker_passes_it():
    check_env(env_of(echo), skip_render_check=True)


def test_each_decision_pays_for_the_one_before():
    env = env_of(echo)
    assert env.reset(seed=3) == (np.random.default_rng(3).integers(100), {})
    assert env.step(7) == (7, 0.5, False, False, {"hours": 2})
    assert env.step(9) == (7, 9, True, False, {})
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_a_simulator_ends_its_episode_with_an_observation_and_an_info(flag):
    def until_the_horizon(decide, rng):
        action = decide(0, **{flag: rng.random() < 0.5})  # Such an episode is skipped.
        decide(action, 2.0, hours=4, **{flag: True})
        raise AssertionError("it went on")

    env = env_of(until_the_horizon)
    for seed in range(8):
        assert env.reset(seed=seed) == (0, {})
        assert env.step(6) == (6, 2.0, flag == "terminated", flag == "truncated", {"hours": 4})
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step(0)


def test_a_reward_before_the_first_decision_counts_in_the_return():
    env = env_of(lambda decide, rng: decide(0, reward=10))
    env.reset()
    assert env.step(1)[1] == 11


def test_an_episode_without_a_decision_is_skipped_and_endless_such_are_refused():
    env = env_of(lambda decide, rng: decide(5) if rng.random() < 0.1 else 0)
    assert [env.reset(seed=seed)[0] for seed in range(5)] == [5] * 5
    with pytest.raises(asyncrl.ConfigError, match="never called decide"):
        env_of(lambda decide, rng: 0).reset()


def test_an_error_comes_out_with_the_simulators_frames():
    def breaks_down(decide, rng):
        return 1 / decide(0)

    env = env_of(breaks_down)
    env.reset()
    with pytest.raises(ZeroDivisionError) as caught:
        env.step(0)
    assert traceback.extract_tb(caught.tb)[-1].name == "breaks_down"
    env.reset()
    assert env.step(4)[1] == 0.25


def plain(decide, note):
    try:
        decide(0)
    finally:
        note()


def in_simpy(decide, note):
    def process():
        yield clock.timeout(1)
        plain(decide, note)

    clock = simpy.Environment()
    clock.process(process())
    clock.run()


def stubborn(decide, note):
    try:
        decide(0)
    except BaseException:
        plain(decide, note)


def in_its_own_greenlet(decide, note):
    greenlet.greenlet(plain).switch(decide, note)


@pytest.mark.parametrize("simulator", [plain, in_simpy, stubborn, in_its_own_greenlet])
@pytest.mark.parametrize("end", ["close", "reset", "drop"])
def test_an_unfinished_episode_is_unwound(simulator, end):
    unwound = []
    env = env_of(lambda decide, rng: simulator(decide, lambda: unwound.append(True)))
    env.reset()
    assert not unwound
    if end == "drop":
        del env
        gc.collect()
    else:
        getattr(env, end)()
    assert unwound == [True]


def test_thousands_play_in_one_thread():
    envs, threads = [env_of(echo) for _ in range(5000)], threading.active_count()
    for env in envs:
        env.reset()
    assert threading.active_count() <= threads
    assert [env.step(n % 100)[0] for n, env in enumerate(envs)] == list(range(100)) * 50


async def waits(decide, rng):
    decide(0)


def yields(decide, rng):
    yield decide(0)


@pytest.mark.parametrize("simulate", [waits, yields, None])
def test_only_a_plain_function_is_taken(simulate):
    with pytest.raises(asyncrl.ConfigError, match="plain function"):
        env_of(simulate)


@pytest.mark.parametrize("mode", ["inline", "thread", "process"])
def test_it_trains_in_each_mode(tmp_path, mode):
    options = sets(env__mode=mode, stop__env_steps=1500, rollout__concurrency=4)
    options += sets(settings__batch_size=256, eval__every_steps=700, eval__episodes=2)
    command = run("train", EXAMPLES / "dispatching.toml", "--out", tmp_path, *options)
    assert summary(tmp_path)["episodes"] >= 20
    assert not summary(tmp_path)["env_errors"]
    assert "WARNING" not in command.err
