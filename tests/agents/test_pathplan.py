import itertools

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl.agents.pathplan import Settings
from asyncrl.agents.pathplan.baselines import greedy_walk, random_walk
from asyncrl.agents.pathplan.belief import LENGTH_SCALE, NOISE, Belief
from asyncrl.agents.pathplan.network import Network, collate, split
from asyncrl.agents.pathplan.world import World, draw_parameters


def test_the_belief_matches_the_textbook_posterior():
    rng = np.random.default_rng(0)
    points, places, values = rng.random((20, 2)), rng.random((15, 2)), rng.random(15)
    places[7] = places[2]

    def matern(a, b):
        r = np.sqrt(3) * np.linalg.norm(a[:, None] - b, axis=2) / LENGTH_SCALE
        return (1 + r) * np.exp(-r)

    belief = Belief.prior(points)
    for place, value in zip(places, values, strict=True):
        belief = belief.measured(place, value)
    across = matern(places, points)
    gain = np.linalg.solve(matern(places, places) + NOISE * np.eye(15), across)
    np.testing.assert_allclose(belief.mean, values @ gain, atol=1e-7)
    np.testing.assert_allclose(belief.variance, 1 - (across * gain).sum(0), atol=1e-7)


@pytest.mark.parametrize(
    "settings", [Settings(), Settings(nodes=(3, 9), neighbours=1, budget=(0.01, 2))]
)
def test_every_walk_that_obeys_the_mask_ends_at_the_goal_within_its_budget(settings):
    rng = np.random.default_rng(1)
    for _ in range(15):
        world = World(draw_parameters(settings, rng), settings)
        for walk in (random_walk(world, rng), greedy_walk(world)):
            length = sum(world.lengths[edge] for edge in itertools.pairwise(walk.path))
            assert all(world.edges[edge] for edge in itertools.pairwise(walk.path))
            assert walk.path[-1] == 1
            assert length <= world.start.budget + 1e-6
            assert len(walk.belief.places) == 1 + int(length / world.interval)


@torch.no_grad()
def test_padding_changes_no_graphs_answer():
    settings, rng = Settings(), np.random.default_rng(2)
    network, memory = Network(settings), np.float32(rng.random((2, settings.width)))
    worlds = [World(draw_parameters(settings, rng), settings) for _ in range(4)]
    calls = [(w.features(w.start), 0, w.allowed(w.start), memory) for w in worlds]

    def answers(calls):
        return split(network(*asyncrl.to_torch(collate(calls))), calls)

    for call, together in zip(calls, answers(calls), strict=True):
        assert np.exp(together[0])[call[2]].sum() == pytest.approx(1)
        for got, wanted in zip(together, answers([call])[0], strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5)
