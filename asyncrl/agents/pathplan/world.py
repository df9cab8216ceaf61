"""The task: a robot on a roadmap measures a hidden field, and must end at the goal."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncrl.agents.pathplan.belief import Belief, Floats
from asyncrl.agents.pathplan.roadmap import GOAL, START, Roadmap
from asyncrl.agents.pathplan.settings import Settings

INTERESTING = 0.4
"""A point is of high interest if the belief's mean plus one deviation is at least this."""
_SLACK = 1e-9
_FLOOR = 0.1  # added to a trace before its logarithm
_MOST_STEPS = 256
_GOING_BACK = 0.1


def draw_parameters(settings: Settings, rng: np.random.Generator) -> dict[str, Any]:
    return {
        "seed": int(rng.integers(1 << 62)),
        "nodes": int(rng.integers(*settings.nodes, endpoint=True)),
        "budget": settings.budget,
        "interval": rng.uniform(*settings.interval),
    }


def world_of(parameters: dict[str, Any], settings: Settings, evaluates: bool = False) -> "World":
    if settings.task == "quick":
        return World(parameters, settings)
    return PublishedWorld(parameters, settings, ends=[(0, 0), (1, 1)] if evaluates else None)


class Walk(NamedTuple):
    path: tuple[int, ...]
    budget: float
    """The distance that the robot may still travel."""
    until_measurement: float
    belief: Belief


class World:
    """The belief covers the roadmap's nodes, and then a grid."""

    ends_at_goal = False
    """If false, the robot may pass through the goal while its budget lasts."""
    _WIDTHS = 0.05, 0.2  # of the field's bumps

    def __init__(self, parameters: dict[str, Any], settings: Settings, ends: Any = None) -> None:
        """`ends` has the places of the start and the goal. They are random without it."""
        rng = np.random.default_rng(parameters["seed"])
        self.nodes = rng.random((parameters["nodes"], 2))
        if ends:
            self.nodes[[START, GOAL]] = ends
        self.roadmap = Roadmap(self.nodes, settings.neighbours)
        self.interval = parameters["interval"]
        axis = self._axis(settings.grid)
        self.grid = np.stack(np.meshgrid(axis, axis), 2).reshape(-1, 2)
        bumps = rng.integers(8, 13)
        self._centres, self._widths = rng.random((bumps, 2)), rng.uniform(*self._WIDTHS, bumps)
        self._peak = 1.0
        self._peak = self.field(self.grid).max()
        budget = max(rng.uniform(*parameters["budget"]), self.roadmap.to_goal[START])
        self.start = Walk((START,), budget, self.interval, self._first_belief())

    def field(self, places: Floats) -> Floats:
        squares = np.square(places[..., None, :] - self._centres).sum(-1)
        return np.exp(-squares / (2 * self._widths**2)).sum(-1) / self._peak

    def moves(self, walk: Walk) -> NDArray[np.int64]:
        """The neighbours from which the goal is within the budget. With none, the episode ends."""
        at, roadmap = walk.path[-1], self.roadmap
        is_affordable = roadmap.lengths[at] + roadmap.to_goal <= walk.budget + _SLACK
        return np.flatnonzero(roadmap.edges[at] & is_affordable)

    def move(self, walk: Walk, node: int) -> Walk:
        """Go along an edge, measuring after each `interval` of the way."""
        at = walk.path[-1]
        belief = walk.belief
        ahead = walk.until_measurement
        length = self.roadmap.lengths[at, node]
        while ahead <= length:
            place = self.nodes[at] + (self.nodes[node] - self.nodes[at]) * (ahead / length)
            belief = belief.measured(place, self.field(place).item())
            ahead = ahead + self.interval
        return Walk((*walk.path, node), walk.budget - length, ahead - length, belief)

    def interest(self, walk: Walk) -> NDArray[np.bool]:
        """The grid's points where the field may be high."""
        interesting = walk.belief.mean + np.sqrt(walk.belief.variance) >= INTERESTING
        interesting[: len(self.nodes)] = False
        return interesting

    def trace(self, walk: Walk) -> float:
        """The uncertainty left: the covariance's trace over the regions of high interest."""
        return float(walk.belief.variance @ self.interest(walk))

    def reward(self, walk: Walk, before: float, after: float) -> float:
        """The reward for the last move: the drop in the logarithm of the trace."""
        return math.log((before + _FLOOR) / (after + _FLOOR))

    def _axis(self, points: int) -> Floats:
        return (np.arange(points) + 0.5) / points

    def _first_belief(self) -> Belief:
        return self._prior().measured(self.nodes[START], self.field(self.nodes[START]).item())

    def _prior(self) -> Belief:
        return Belief.prior(np.concatenate([self.nodes, self.grid]))


class PublishedWorld(World):
    """CAtNIPP's own field, grid, ending and reward."""

    ends_at_goal = True
    _WIDTHS = 0.08, 0.12

    def moves(self, walk: Walk) -> NDArray[np.int64]:
        return np.zeros(0, np.int64) if self._is_over(walk) else super().moves(walk)

    def reward(self, walk: Walk, before: float, after: float) -> float:
        """The trace's relative drop, less a cost for going straight back and a cost at the end."""
        reward = (before - after) / before if after < before else 0.0
        if walk.path[-1] in walk.path[-3:-1]:
            reward -= _GOING_BACK
        return reward - after / len(self.grid) if self._is_over(walk) else reward

    def _is_over(self, walk: Walk) -> bool:
        return walk.path[-1] == GOAL or len(walk.path) > _MOST_STEPS

    def _axis(self, points: int) -> Floats:
        return np.linspace(0, 1, points)

    def _first_belief(self) -> Belief:
        return self._prior()
