"""Hand-written rules for the examples, and the episodes that score a rule or a policy.

Training never has the seeds of these episodes.
"""

import functools
import itertools
import sys
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))
TEST_SEEDS, TUNING_SEEDS = range(10_000, 10_500), range(100)


def atcs(work, setup, slack, weight, due_scale, setup_scale):
    """The log of the apparent tardiness cost with set-ups (Lee, Bhaskaran and Pinedo 1997)."""
    urgency = slack.clip(min=0) / (due_scale * work.mean())
    return np.log(weight / work) - urgency - setup / setup_scale


PRIORITIES = {
    "first in, first out": lambda work, setup, slack, weight: -np.arange(len(work)),
    "earliest due date": lambda work, setup, slack, weight: -(slack + work),
    "weighted shortest time": lambda work, setup, slack, weight: weight / (work + setup),
}


def dispatching_cost(policy, seeds=TEST_SEEDS):
    from dispatching import workshop

    env, cost = workshop(), 0.0
    for seed in seeds:
        (observation, _), is_over = env.reset(seed=seed), False
        while not is_over:
            observation, reward, is_over, _, _ = env.step(policy(observation))
            cost -= reward
    return cost / len(seeds)


def by_priority(priority):
    return lambda observation: priority(*observation["jobs"].T[:4]).argmax()


def dispatching_rules():
    """Each rule's cost. ATCS gets the best scales of a grid, on other episodes."""
    grid = itertools.product([1, 2, 3, 5, 8], [1, 2, 3, 4, 6])
    variants = [functools.partial(atcs, due_scale=due, setup_scale=setup) for due, setup in grid]
    tuned = min(variants, key=lambda one: dispatching_cost(by_priority(one), TUNING_SEEDS))
    rules = PRIORITIES | {"ATCS ({due_scale}, {setup_scale})".format(**tuned.keywords): tuned}
    return {name: dispatching_cost(by_priority(rule)) for name, rule in rules.items()}


def spread_return(act):
    """The mean return of an agent. `act(world, observations)` gives a list of actions."""
    from mpe2 import simple_spread_v4

    env, total = simple_spread_v4.parallel_env(), 0.0
    for seed in TEST_SEEDS:
        observations, _ = env.reset(seed=seed)
        while env.agents:
            actions = act(env.unwrapped.world, [observations[agent] for agent in env.agents])
            observations, rewards, *_ = env.step(dict(zip(env.agents, actions, strict=True)))
            total += np.mean(list(rewards.values()))
    return total / len(TEST_SEEDS)


def to_own_landmarks(world, observations):
    """Take the assignment with the least total distance, and brake on the way in."""
    pushes = np.array([[0, 0], [-1, 0], [1, 0], [0, -1], [0, 1]])
    places = np.array([agent.state.p_pos for agent in world.agents])
    speeds = np.array([agent.state.p_vel for agent in world.agents])
    orders = np.array(list(itertools.permutations(mark.state.p_pos for mark in world.landmarks)))
    goals = orders[np.linalg.norm(orders - places, axis=2).sum(1).argmin()]
    # Where each push would bring an agent to rest, under the world's damping.
    rests = (places + 0.4 * speeds)[:, None] + 0.2 * pushes
    return np.linalg.norm(rests - goals[:, None], axis=2).argmin(1).tolist()


def spread_rules():
    rng = np.random.default_rng(0)
    at_random = spread_return(lambda world, observations: rng.integers(5, size=3).tolist())
    return {"random play": at_random, "a landmark each": spread_return(to_own_landmarks)}
