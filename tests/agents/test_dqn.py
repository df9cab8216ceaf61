import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from gymnasium.utils.env_checker import check_env

import asyncrl
from asyncrl.agents.dqn import Settings
from asyncrl.agents.dqn.learning import loss_of
from asyncrl.agents.dqn.network import Network, seat_of
from asyncrl.agents.dqn.playing import epsilon_of, unrolls_of
from asyncrl.agents.nn.encoders import Encoder

SETTINGS = Settings(gamma=0.5, n_step=2)
MASKS = asyncrl.Masks(Discrete(2))


def unroll(terminated, mask=None):
    """Step t sees t, has the values (t, 10 t), takes action 0 and is paid t + 1."""
    seen = np.tile(np.float32([0, 1, 2]), 2)[:, None]
    steps = asyncrl.Steps(
        lengths=np.array([3, 3]),
        observations=(seen,),
        masks=None if mask is None else np.tile(mask, (6, 1)),
        notes=(np.zeros(6, int), seen[:, 0], 10 * seen[:, 0]),
        rewards=seen[:, 0] + 1,
        terminated=np.array([0, 0, terminated] * 2, bool),
        truncated=np.zeros(6, bool),
        info={},
        last_observations=(np.float32([[3], [3]]),),
        last_masks=None if mask is None else np.tile(mask, (2, 1)),
    )
    first, second = unrolls_of(steps, np.float32([30, 30]), SETTINGS)
    np.testing.assert_equal(first, second)
    return first


class Scaling:
    """Stands for a network whose values are what it sees, times these."""

    encoder, masks = Encoder, MASKS

    def __init__(self, *factors):
        self._factors = torch.tensor(factors)

    def __call__(self, seen):
        return seen * self._factors


def errors_of(*unrolls):
    replay = asyncrl.Replay(8)
    for one in unrolls:
        replay.add_episode(one[0], [1, 1, 1, 0])
    sample = replay.sample(3 * len(unrolls), window=(0, 2))
    cpu = torch.device("cpu")
    return loss_of(Scaling(1.0, 10.0), Scaling(100.0, 4.0), sample, 0.5, cpu)[1].tolist()


@pytest.mark.parametrize(
    ("terminated", "wanted"),
    [
        (False, [1 + 2 / 2 + 20 / 4, 2 + 3 / 2 + 30 / 4 - 1, 3 + 30 / 2 - 2, 0]),
        (True, [1 + 2 / 2 + 20 / 4, 2 + 3 / 2 - 1, 3 - 2, 0]),
    ],
)
def test_the_actors_priorities_are_n_step_errors(terminated, wanted):
    np.testing.assert_allclose(unroll(terminated)[1], wanted, atol=1e-5)


UNMASKED = [1 + 2 / 2 + 8 / 4, 2 + 3 / 2 + 12 / 4 - 1, 3 + 12 / 2 - 2]
MASKED = [1 + 2 / 2 + 200 / 4, 2 + 3 / 2 + 300 / 4 - 1, 3 + 300 / 2 - 2]


def test_the_network_picks_the_action_and_the_target_values_it():
    assert errors_of(unroll(terminated=False)) == UNMASKED


def test_the_target_is_of_a_legal_action_also_beside_steps_that_have_no_mask():
    masked = unroll(terminated=False, mask=np.array([True, False]))
    assert errors_of(masked) == MASKED
    assert errors_of(unroll(terminated=False), masked) == UNMASKED + MASKED


def epsilons(over, workers, concurrency):
    rollout = {"workers": workers, "concurrency": concurrency}
    config = asyncrl.load_config("catch-dqn", {"rollout": rollout, "settings.epsilon_over": over})
    return [epsilon_of(number, config) for number in range(workers * concurrency)]


@pytest.mark.parametrize(("workers", "concurrency"), [(1, 8), (2, 4), (8, 1)])
def test_each_actor_of_the_run_has_its_own_epsilon(workers, concurrency):
    found = sorted(epsilons("run", workers, concurrency), reverse=True)
    np.testing.assert_allclose(found, 0.4 ** np.arange(1, 9))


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
    network = Network(seat_of(config), config)
    features = network.inputs_for([config.make_env().reset()[0]])
    assert network(*asyncrl.to_torch(features)).shape == (1, 3)
    assert network.encoder.reader.image_shapes == [(4, 10, 10)]
