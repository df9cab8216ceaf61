"""How the agents read spaces and vector environments, and what that means for older runs."""

import numpy as np
import pytest
import test_ppo
from gymnasium import spaces
from simulators import config_of, env_of

import asyncrl
from asyncrl.agents import dqn, efficientzero, ppo
from asyncrl.agents.spaces.actions import Actions
from asyncrl.agents.spaces.observations import Observations
from asyncrl.agents.spaces.views import servers_conventions

CUBE = spaces.Box(0, 1, (10, 10, 10), bool)
BYTES = spaces.Box(0, 255, (6, 6, 1), np.uint8)


@pytest.mark.parametrize("resets", ["SameStep", "Disabled"])
async def test_ppo_keeps_the_first_step_of_an_episode_in_every_autoreset_mode(
    server, client, resets
):
    config = config_of("Native-v0", vector=2, resets=resets)
    config.settings = ppo.Settings(unroll=5, batch_size=10)
    unroll = await test_ppo.played(server, client, config)
    assert unroll.lengths.tolist() == [2, 2, 1] * 2
    assert unroll.features[0][:, 0].tolist() == [0, 1, 0, 1, 0] * 2
    assert unroll.last_features[0][:, 0].tolist() == [2, 2, 1] * 2


async def test_a_reset_of_some_members_leaves_the_others_returns():
    env, tally = env_of(config_of("Native-v0", vector=2, resets="Disabled"))
    await env.reset()
    await env.step(np.zeros(2, int))
    await env.reset(options={"reset_mask": np.array([True, False])})
    await env.step(np.zeros(2, int))
    assert (tally.steps, tally.returns) == (4, [0.02])


def test_wide_and_one_sided_actions_are_explored_over_their_range():
    largest = np.finfo(np.float32).max
    low = np.float32([0, 20, 0, -np.inf, -np.inf, -largest, -2])
    high = np.float32([1e6, np.inf, np.inf, -5, np.inf, largest, 2])
    actions = Actions(spaces.Box(low, high))
    ends = actions.for_envs(np.array([[-1] * 7, [1] * 7])).T.tolist()
    assert ends == [[0, 1e6], [20, 60], [0, 2], [-15, -5], [-1, 1], [-1, 1], [-2, 2]]
    unscaled = Actions(spaces.Box(low, high), scale_wide=False)
    assert unscaled.for_env(np.ones(7)).tolist() == [1, 20, 1, -5, 1, 1, 2]


@pytest.mark.parametrize(
    ("shape", "channel_axis", "moved"),
    [
        ((10, 10, 10), "auto", True),
        ((10, 10, 10), "first", False),
        ((10, 10, 10), "shorter", False),
        ((8, 8, 20), "auto", True),
        ((20, 8, 8), "auto", False),
        ((21, 16, 3), "auto", True),
        ((3, 21, 16), "auto", False),
        ((6, 7, 12), "last", True),
    ],
)
def test_the_channel_axis_is_found(shape, channel_axis, moved):
    space = spaces.Box(0, 255, shape, np.uint8)
    image = space.sample()
    _, (read,) = Observations(space, channel_axis).stack([image])
    np.testing.assert_array_equal(read, image.transpose(2, 0, 1) if moved else image)


@pytest.mark.parametrize("value", [0.9, -3.0, 300])
def test_a_frame_that_its_byte_space_cannot_hold_is_refused(value):
    with pytest.raises(asyncrl.ConfigError, match="which its space's uint8 cannot"):
        Observations(BYTES).stack([np.full(BYTES.shape, value)])


def test_floats_that_fit_a_byte_space_are_kept():
    assert Observations(BYTES).stack([np.full(BYTES.shape, 230.0)])[1].max() == 230
    small = spaces.Dict(a=spaces.Box(0, 255, (2,), np.uint8))
    assert Observations(small).stack([{"a": [0.25, 0.5]}])[0].tolist() == [[0.25, 0.5]]


@pytest.mark.parametrize("agent", [ppo, dqn, efficientzero])
async def test_weights_for_another_channel_axis_are_refused(agent):
    def set_up(server, channel_axis):
        config = config_of("Counting", space=CUBE)
        config.settings, config.env.channel_axis = agent.Settings(), channel_axis
        config.server.device = "cpu"
        agent.setup(server, config)

    older, newer = asyncrl.Server(None), asyncrl.Server(None)
    set_up(older, "shorter")
    set_up(newer, "auto")
    async with older, newer, asyncrl.connect(older) as old, asyncrl.connect(newer) as new:
        assert (await servers_conventions(old)).channel_axis == "shorter"
        assert (await servers_conventions(new)).channel_axis == "auto"
        weights, _ = await old.model("policy").weights()
        with pytest.raises(asyncrl.RequestError, match="env_channel_axis is missing"):
            await new.model("policy").publish(weights)


@pytest.mark.parametrize("case", [0, 1, 5, 6, 7, 8, 11])
def test_vectors_are_read_as_gymnasium_flattens_them(case):
    space = test_ppo.OBSERVATIONS[case]
    observations = [space.sample() for _ in range(5)]
    wanted = np.float32([spaces.flatten(space, observation) for observation in observations])
    np.testing.assert_array_equal(Observations(space).stack(observations)[0], wanted)


def test_a_set_is_read_as_its_mean_and_its_count():
    space = spaces.Sequence(spaces.Dict(kind=spaces.Discrete(2), size=spaces.Box(0, 9, (1,))))
    sets = [(), ({"kind": 0, "size": [1.0]}, {"kind": 1, "size": [4.0]})]
    wanted = [[0, 0, 0, 0], [0.5, 0.5, 2.5, np.log(3)]]
    np.testing.assert_allclose(Observations(space).stack(sets)[0], wanted, rtol=1e-6)
