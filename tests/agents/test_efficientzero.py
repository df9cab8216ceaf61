import dataclasses

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl.agent.metrics import Tally
from asyncrl.agents import efficientzero
from asyncrl.agents.efficientzero import Settings, targets
from asyncrl.agents.efficientzero.learning import Consistency, losses_of
from asyncrl.agents.efficientzero.network import Network
from asyncrl.agents.efficientzero.planning import plan
from asyncrl.agents.efficientzero.play import Step, segment
from asyncrl.agents.efficientzero.reanalysis import make_batch
from asyncrl.agents.efficientzero.support import number_of, two_hot

SETTINGS = Settings(gamma=0.5, total_updates=1000, simulations=4, frames=2, reanalysed_share=1)


class Target:
    """The value of frame t is 100 t. Action 1 pays 1, and `memory` counts the LSTM's steps."""

    def __init__(self):
        self.memories = []

    def method(self, name):
        return getattr(self, name)

    async def initial(self, frames):
        return 0, np.zeros(2), 100.0 * frames[-1, 0]

    async def recurrent(self, hidden, action, memory):
        self.memories.append((hidden, memory[0, 0]))
        memory = memory + np.float32([[1], [action]])
        return hidden + 1, np.float32([0, 9]), 0.0, memory[1, 0], memory


async def batch_of(length, start, terminated, age=0, settings=SETTINGS):
    """Step t shows t, and pays 2 to the power of t."""
    steps = [Step(np.float32([t]), 1, 2.0**t, np.float32([1, 0]), True) for t in range(length)]
    steps.append(Step(np.float32([length]), 0, 0.0, np.float32([0, 0]), not terminated))
    replay = asyncrl.Replay(99)
    replay.add_episode(*segment(steps, start, start + 1, 0, settings))
    sample = replay.sample(1, window=settings.window)
    batch = await make_batch(sample, Target(), age, settings, np.random.default_rng(0))
    return {name: rows[0] for name, rows in batch.items()}


async def test_targets_in_the_middle_of_a_game():
    batch = await batch_of(20, 1, terminated=True)
    # Each discounted reward of step t is 2^t, and V is 100 (t + 5) / 32.
    assert batch["values"].tolist() == [5 * 2**t + 100 * (t + 5) / 32 for t in range(1, 7)]
    assert batch["prefixes"].tolist() == [2, 6, 14, 30, 62]
    assert batch["frames"].ravel().tolist() == list(range(7))
    assert batch["known"].all()
    assert (batch["policies"][:, 1] > 0).all()  # The stored ones never tried action 1.


@pytest.mark.parametrize("terminated", [True, False])
async def test_targets_at_the_end_of_a_game(terminated):
    batch, last = await batch_of(3, 0, terminated), 0 if terminated else 300
    assert batch["values"][:4].tolist() == [3 + last / 8, 4 + last / 4, 4 + last / 2, last]
    assert batch["prefixes"].tolist() == [1, 3, 7, 7, 7]
    assert batch["policies"].sum(1).tolist() == [1, 1, 1, 0, 0, 0]
    assert batch["seen"].tolist() == [True] * 4 + [False] * 2
    assert batch["known"].tolist() == [True] * 4 + [terminated] * 2
    assert not terminated or not batch["values"][3:].any()


@pytest.mark.parametrize(("age", "k"), [(299, 5), (300, 4), (900, 2), (99_999, 1)])
async def test_stale_games_have_shorter_horizons(age, k):
    assert (await batch_of(20, 0, True, age))["values"][0] == k + 100 * k / 2**k


async def test_a_value_can_come_from_a_fresh_search_and_a_policy_from_the_replay():
    settings = dataclasses.replace(
        SETTINGS, value_from_search=True, reanalysed_share=0, simulations=1
    )
    batch = await batch_of(20, 0, True, settings=settings)
    assert 5 + 250 / 32 <= batch["values"][0] <= 5 + 250.5 / 32  # the mean of 500 and one reward
    assert batch["policies"].tolist() == [[1, 0]] * 6


async def test_the_prefix_and_the_lstm_reset_together():
    assert targets.value_prefixes(np.ones((1, 7)), 3).tolist() == [[1, 2, 3, 1, 2, 3, 1]]
    model, settings = Target(), Settings(simulations=7, prefix_horizon=3, gamma=1)
    found = await plan(model, (0, np.float32([0, 9]), 0.0), settings, None)
    assert model.memories == [(depth, depth % 3) for depth in range(7)]
    assert found.q[1] == np.mean(range(1, 8))


def test_two_hot_vectors_match_worked_numbers_and_invert():
    assert two_hot(torch.tensor(-3.0), 2).tolist() == pytest.approx(
        [0.003, 0.997, 0, 0, 0], abs=1e-6
    )
    numbers = torch.tensor([-500, -1.5, 0, 0.01, 7, 3000])
    torch.testing.assert_close(
        number_of(two_hot(numbers, 300).log()), numbers, rtol=1e-4, atol=1e-5
    )


async def test_the_atari_config_plays_reanalyses_and_learns_on_real_pong_frames(server, client):
    brief = {"simulations": 2, "batch_size": 2, "min_size": 2, "segment": 6}
    config = asyncrl.load_config(
        "atari-efficientzero", {"settings": brief, "env.kwargs.max_frames": 130}
    )
    efficientzero.setup(server, config)
    await client.store.set("updates", 0)
    actor = asyncrl.Actor(0, config, tally := Tally())
    await efficientzero.play(client, config, actor)
    await efficientzero.roles["reanalyse"](client, config, actor)
    batch = await client.queue("batches").get()
    assert (batch["frames"].shape, batch["frames"].dtype) == ((2, 9, 3, 96, 96), np.uint8)
    assert len(np.unique(batch["frames"])) > 10
    drawn = await client.replay("steps").sample(2000, min_size=1, beta=0)
    assert len(set(drawn.ids)) <= tally.steps < await client.replay("steps").size()
    network = Network(config)
    losses, _ = losses_of(
        network, Consistency(network.trunk.size, 8), asyncrl.to_torch(batch), config.settings
    )
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
