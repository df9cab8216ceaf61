"""The simple planners that the policy is compared with. Each walks for as long as it can."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from asyncrl.agents.pathplan.belief import Floats
from asyncrl.agents.pathplan.roadmap import GOAL
from asyncrl.agents.pathplan.world import Walk, World

Rule = Callable[[Walk, NDArray[np.int64]], Floats]
"""How good each of the allowed neighbours is."""


def random_walk(world: World, rng: np.random.Generator) -> Walk:
    return _walk_by(lambda _, nodes: rng.random(len(nodes)), world)


def variance_walk(world: World) -> Walk:
    """Go to the neighbour with the highest variance."""
    return _walk_by(lambda walk, nodes: walk.belief.variance[nodes], world)


def greedy_walk(world: World) -> Walk:
    """Go to the neighbour where a measurement would most lower the current trace.

    Judging by the measurements along the edge would fail on a dense roadmap, most of whose edges
    are too short to have any.
    """
    return _walk_by(lambda walk, nodes: walk.belief.gains(nodes, world.interest(walk)), world)


def _walk_by(rule: Rule, world: World) -> Walk:
    walk = world.start
    while len(nodes := world.moves(walk)):
        if world.ends_at_goal and len(nodes) > 1:
            nodes = nodes[nodes != GOAL]
        walk = world.move(walk, int(nodes[rule(walk, nodes).argmax()]))
    return walk
