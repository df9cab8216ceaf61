import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import asyncrl
from asyncrl.agents.dqn import Settings
from asyncrl.agents.dqn.learning import loss_of
from asyncrl.agents.dqn.network import Network
from asyncrl.agents.dqn.play import epsilon_of, unroll_of

SETTINGS = Settings(gamma=0.5, n_step=2)


def unroll(terminated):
    """Step t sees t, has the values (t, 10 t), takes action 0 and is paid t + 1."""
    steps = [((np.float32([t]),), np.float32([t, 10 * t]), 0, t + 1.0, True) for t in range(3)]
    return unroll_of(
        [*steps, ((np.float32([3]),), np.float32([3, 30]), 0, 0, not terminated)], SETTINGS
    )


@pytest.mark.parametrize(
    ("terminated", "wanted"),
    [
        (False, [1 + 2 / 2 + 20 / 4, 2 + 3 / 2 + 30 / 4 - 1, 3 + 30 / 2 - 2, 0]),
        (True, [1 + 2 / 2 + 20 / 4, 2 + 3 / 2 - 1, 3 - 2, 0]),
    ],
)
def test_the_actors_priorities_are_n_step_errors(terminated, wanted):
    np.testing.assert_allclose(unroll(terminated)[1], wanted, atol=1e-5)


def test_the_network_picks_the_action_and_the_target_values_it():
    replay = asyncrl.Replay(8)
    replay.add_episode(unroll(terminated=False)[0], [1, 1, 1, 0])
    _, errors = loss_of(
        lambda x: x * torch.tensor([1.0, 10.0]),
        lambda x: x * torch.tensor([100.0, 4.0]),
        replay.sample(3, window=(0, 2)),
        0.5,
        torch.device("cpu"),
    )
    assert errors.tolist() == [1 + 2 / 2 + 8 / 4, 2 + 3 / 2 + 12 / 4 - 1, 3 + 12 / 2 - 2]


def test_each_actor_has_its_own_epsilon():
    epsilons = [epsilon_of(number, 8, SETTINGS) for number in range(8, 16)]
    np.testing.assert_allclose(epsilons, 0.4 ** np.arange(1, 9))


def test_catch_is_a_gymnasium_environment_that_following_the_ball_wins():
    env = asyncrl.load_config("catch-dqn").make_env()
    check_env(env.unwrapped)
    for seed in range(10):
        board, _ = env.reset(seed=seed)
        ball = board[0].argmax()
        for _ in range(9):
            board, reward, over, _, _ = env.step(1 + np.sign(ball - board[-1].argmax()))
        assert (board.shape, reward, over) == ((10, 5), 1, True)


def test_minatar_gets_a_cnn():
    config = asyncrl.load_config("minatar-breakout")
    network = Network(config)
    features = network.observations.collate([(config.make_env().reset()[0],)])
    assert network(*asyncrl.to_torch(features)).shape == (1, 3)
    assert network.observations.image_shapes == [(4, 10, 10)]
