"""Making and closing environments that are slow, fail to start, or run a loop of their own."""

import asyncio
import os
import signal

import pytest
from simulators import config_of, env_of

import asyncrl
from asyncrl.rollout import failures, survey
from asyncrl.rollout.environment import close_all

MODES = ["inline", "thread", "process"]


@pytest.fixture
def notes(tmp_path, monkeypatch):
    failures.warn_once.cache_clear()
    monkeypatch.setattr("asyncrl.rollout.environment.pause_after", lambda failures: 0)
    monkeypatch.setattr(survey, "pause_after", lambda failures: 0)
    return tmp_path / "notes"


@pytest.mark.parametrize("mode", MODES)
async def test_reading_attributes_starts_no_second_simulator(mode, notes):
    env, _ = env_of(config_of("Heavy", mode, notes=notes))
    assert env.action_space.n == 2
    await env.reset()
    await env.step(0)
    assert (env.count, env.doubled(), env.unwrapped.count, env.lock.locked()) == (1, 2, 1, False)
    assert not hasattr(env, "nothing")
    env.unwrapped.count = 7
    assert env.doubled() == 14
    await env.close()
    assert notes.read_text().split() == ["made", "closed"]


@pytest.mark.parametrize("mode", MODES)
async def test_a_slow_close_finishes_although_the_actor_is_cancelled(mode, notes):
    env, _ = env_of(config_of("Heavy", mode, notes=notes, closing=0.4))
    await env.reset()
    began = asyncio.Event()
    closing = asyncio.create_task(close_all([env._environment], began.set))
    await began.wait()
    closing.cancel()
    await asyncio.wait([closing])
    assert notes.read_text().split() == ["made", "closed"]


async def test_a_schedulers_sigterm_leaves_a_child_to_be_closed(notes):
    env, _ = env_of(config_of("Heavy", "process", notes=notes))
    await env.reset()
    os.kill(env.pid, signal.SIGTERM)
    await env.close()
    assert notes.read_text().split() == ["made", "closed"]


async def test_a_close_that_hangs_is_given_up_with_a_warning(notes, caplog):
    config = config_of("Heavy", "process", notes=notes, closing=1000)
    config.env.close_timeout = 0.1
    env, _ = env_of(config)
    await env.reset()
    await env.close()
    assert "over env.close_timeout, 0.1 s" in caplog.text


@pytest.mark.parametrize(
    ("mode", "start", "cause"),
    [
        ("inline", "raise", "the port is taken"),
        ("thread", "hang", "over env.start_timeout"),
        ("process", "hang", "over env.start_timeout"),
    ],
)
async def test_a_simulator_that_fails_to_start_is_tried_again(mode, start, cause, notes, caplog):
    config = config_of("Heavy", mode, notes=notes, starts=[start])
    config.env.start_timeout = 1.0
    env, tally = env_of(config)
    await env.reset()
    await env.close()
    assert tally.env_errors
    assert cause in caplog.text


async def test_a_simulator_that_never_starts_ends_the_worker(notes):
    env, _ = env_of(config_of("Heavy", notes=notes, starts=["raise"] * 9))
    with pytest.raises(asyncrl.EnvironmentFailed, match="the port is taken"):
        _ = env.action_space
    with pytest.raises(RuntimeError, match=r"failed 5 times in a row: .* the port is taken"):
        await env.reset()
    assert notes.read_text().split() == ["made"] * 5


def test_reading_the_spaces_has_a_time_limit_and_more_tries(notes, caplog):
    config = config_of("Heavy", "thread", notes=notes, starts=["raise", "hang"])
    config.env.start_timeout = 1.0
    assert config.spaces()[1].n == 2
    assert "over env.start_timeout" in caplog.text


async def test_a_child_seeds_its_global_generators_by_its_actor(notes):
    envs = [env_of(config_of("Heavy", "process", notes=notes), number)[0] for number in (0, 0, 1)]
    await asyncio.gather(*(env.reset() for env in envs))
    first, again, other = (env.draws for env in envs)
    await asyncio.gather(*(env.close() for env in envs))
    assert first == again
    assert not set(first) & set(other)


@pytest.mark.filterwarnings("ignore:coroutine 'sleep' was never awaited")
async def test_an_environment_with_its_own_loop_is_pointed_to_a_mode_that_runs_it():
    env, _ = env_of(config_of("OwnLoop", when="stepped"))
    await env.reset()
    with pytest.raises(asyncrl.EnvironmentFailed, match=r"set env\.mode"):
        await env.step(0)
    with pytest.raises(asyncrl.ConfigError, match=r"set env\.mode"):
        config_of("OwnLoop", when="made").spaces()
    for mode in ("thread", "process"):
        config = config_of("OwnLoop", mode, when="made")
        env, _ = env_of(config)
        assert config.spaces() == (env.observation_space, env.action_space)
        await env.reset()
        await env.step(0)
        await env.close()
