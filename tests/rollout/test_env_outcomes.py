"""What environments return: odd shapes, infinities, and wrappers' statistics."""

import numpy as np
import pytest
from commands import TOY
from gymnasium import spaces
from simulators import config_of, env_of

import asyncrl
from asyncrl.rollout.failures import warn_once
from asyncrl.run import evaluation

PLANE = spaces.Box(0, 1, (2, 3))
HALVES = spaces.Box(0, np.inf, (40,), np.float16)
PARTS = spaces.Dict(a=spaces.Tuple([PLANE]))


@pytest.fixture(autouse=True)
def forget_warnings():
    warn_once.cache_clear()


async def first_step(config):
    env, _ = env_of(config)
    await env.reset()
    return await env.step(np.zeros(2, int) if config.env.vector else 0)


@pytest.mark.parametrize("vector", [None, 2])
@pytest.mark.parametrize(
    ("gives", "cause"),
    [
        ({"observation": np.zeros(3)}, r"observation has shape \(3,\), but its space .* \(2,\)"),
        ({"observation": np.zeros((3, 2)), "space": PLANE}, r"shape \(3, 2\), but"),
        ({"observation": [[0], [0, 1]]}, "observation has no one shape"),
        ({"observation": {"a": (np.zeros(4),)}, "space": PARTS}, r"\['a'\]\[0\] has shape \(4,\)"),
        ({"observation": {}, "space": PARTS}, r"observation has no \['a'\]"),
        ({"observation": np.float32([np.inf, -np.inf])}, "observation holds infinity"),
        ({"observation": np.full(40, np.inf), "space": HALVES}, "observation holds infinity"),
        ({"reward": np.ones(2)}, r"reward must be one number, not of shape \(2,\)"),
        ({"reward": None}, "reward must be one number, not None"),
    ],
)
async def test_a_misshapen_or_infinite_outcome_is_named(gives, cause, vector):
    with pytest.raises(asyncrl.EnvironmentFailed, match=cause):
        await first_step(config_of("Counting", vector=vector, **gives))


@pytest.mark.parametrize("vector", [None, 2])
@pytest.mark.parametrize("reward", [np.float32([3]), [3], np.array([[3]])])
async def test_a_reward_of_one_item_is_its_number(reward, vector):
    got = (await first_step(config_of("Counting", vector=vector, reward=reward)))[1]
    assert np.array(got).tolist() == ([3, 3] if vector else 3)


async def test_large_numbers_are_not_taken_for_infinity():
    await first_step(config_of("Counting", space=HALVES, observation=np.full(40, 6e4, np.float16)))


async def test_a_members_floats_in_a_byte_space_are_named():
    frames = {"space": spaces.Box(0, 255, (2,), np.uint8), "observation": np.float32([0, 0.5])}
    with pytest.raises(asyncrl.EnvironmentFailed, match=r"from 0 to 0\.5, which its space's uint8"):
        await first_step(config_of("Counting", vector=2, **frames))


@pytest.mark.parametrize("observation", [np.zeros(3), np.full(2, np.inf)])
async def test_an_agent_that_may_cope_with_an_odd_observation_is_only_warned(observation, caplog):
    config = config_of("Counting", observation=observation)
    config.agent = asyncrl.load_config(TOY).agent
    for _ in range(2):
        np.testing.assert_array_equal((await first_step(config))[0], observation, strict=True)
    assert caplog.text.count("the observation h") == 1


@pytest.mark.parametrize("resets", [None, "NextStep", "SameStep"])
async def test_the_true_return_is_shown_beside_the_scaled_one(resets):
    config = config_of("Native-v0", vector=2, resets=resets) if resets else config_of("scaled")
    env, tally = env_of(config)
    await env.reset()
    for _ in range(2):
        await env.step(np.zeros(2, int))
    assert set(tally.returns) == {0.02}
    assert tally.metrics.take_means() == {"true_return": 2}


async def test_an_agent_that_has_not_read_the_autoreset_mode_is_warned(caplog):
    for reads in (True, False):
        env, tally = env_of(config_of("Native-v0", vector=2, resets="SameStep"))
        assert not reads or env.metadata["autoreset_mode"].value == "SameStep"
        await env.reset()
        for _ in range(4):
            await env.step(np.zeros(2, int))
        assert (tally.steps, "autoreset_mode" in caplog.text) == (8, not reads)


async def test_same_step_autoreset_that_is_not_declared_is_refused():
    env, _ = env_of(config_of("Native-v0", vector=2, resets="SameStep", declares=False))
    await env.reset()
    await env.step(np.zeros(2, int))
    with pytest.raises(asyncrl.ConfigError, match="SAME_STEP"):
        await env.step(np.zeros(2, int))


class Greedy:
    """Stands for a client, and notes what its policy is shown."""

    def __init__(self):
        self.seen = []

    def model(self, key):
        return self

    async def call(self, name):
        return "auto", True

    def method(self, name):
        return self.act

    async def act(self, observation, mask=None):
        self.seen.append(observation[0])
        return 0


async def test_an_evaluation_shows_the_true_return():
    line = await evaluation.play_episode(Greedy(), config_of("scaled"), 0)
    assert line == {"return": 0.02, "true_return": 2}


@pytest.mark.parametrize("mode", ["inline", "thread", "process"])
async def test_an_evaluation_counts_rewards_that_are_not_normalised(mode):
    figures = await evaluation.play_episode(Greedy(), config_of("normalised", mode), 0)
    assert figures["return"] == pytest.approx(2)
