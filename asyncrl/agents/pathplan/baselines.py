"""The planners that the policy is compared with. Both use their whole budget."""

import numpy as np

from asyncrl.agents.pathplan.world import Walk, World


def random_walk(world: World, rng: np.random.Generator) -> Walk:
    walk = world.start
    while len(moves := np.flatnonzero(world.allowed(walk))):
        walk = world.move(walk, int(rng.choice(moves)))
    return walk


def greedy_walk(world: World) -> Walk:
    """Take the edge that most lowers the variance over today's regions of high interest.

    The variance does not depend on the measured values, so this does not see the field.
    """
    walk = world.start
    while len(moves := np.flatnonzero(world.allowed(walk))):
        walks, interest = [world.move(walk, int(node)) for node in moves], world.interest(walk)
        walk = walks[np.argmin([after.belief.variance @ interest for after in walks])]
    return walk
