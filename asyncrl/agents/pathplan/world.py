"""The task: a robot on a roadmap measures a hidden field, and must end at the goal."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncrl.agents.pathplan.belief import Belief, Floats
from asyncrl.agents.pathplan.settings import Settings

FEATURES = 9
_INTERESTING = 0.4  # for the belief's mean plus one deviation
_SLACK = 1e-9


def draw_parameters(settings: Settings, rng: np.random.Generator) -> dict[str, Any]:
    return {
        "seed": int(rng.integers(1 << 62)),
        "nodes": int(rng.integers(*settings.nodes, endpoint=True)),
        "budget": settings.budget,
        "interval": rng.uniform(*settings.interval),
    }


class Walk(NamedTuple):
    path: tuple[int, ...]
    budget: float
    """What is left."""
    until_measurement: float
    belief: Belief


class World:
    """Node 0 is the start and node 1 the goal. The belief covers the nodes, then a grid."""

    def __init__(self, parameters: dict[str, Any], settings: Settings) -> None:
        rng = np.random.default_rng(parameters["seed"])
        self.nodes = rng.random((parameters["nodes"], 2))
        self.lengths = np.linalg.norm(self.nodes[:, None] - self.nodes, axis=2)
        self.edges, self.distances = _roadmap(self.lengths, settings.neighbours)
        self.interval = parameters["interval"]
        axis = (np.arange(settings.grid) + 0.5) / settings.grid
        self.grid = np.stack(np.meshgrid(axis, axis), 2).reshape(-1, 2)
        bumps = rng.integers(8, 13)
        self._centres, self._widths = rng.random((bumps, 2)), rng.uniform(0.05, 0.2, bumps)
        self._peak = 1.0
        self._peak = self.field(self.grid).max()
        budget = max(rng.uniform(*parameters["budget"]), self.distances[0, 1])
        prior = Belief.prior(np.concatenate([self.nodes, self.grid]))
        start = prior.measured(self.nodes[0], self.field(self.nodes[0]).item())
        self.start = Walk((0,), budget, self.interval, start)

    def field(self, places: Floats) -> Floats:
        squares = np.square(places[..., None, :] - self._centres).sum(-1)
        return np.exp(-squares / (2 * self._widths**2)).sum(-1) / self._peak

    def allowed(self, walk: Walk) -> NDArray[np.bool]:
        """The neighbours from which the goal is within the budget. Only the goal can have none."""
        at = walk.path[-1]
        return self.edges[at] & (self.lengths[at] + self.distances[1] <= walk.budget + _SLACK)

    def move(self, walk: Walk, node: int) -> Walk:
        """Go along an edge, measuring after each `interval` of the way."""
        at, belief, ahead = walk.path[-1], walk.belief, walk.until_measurement
        length = self.lengths[at, node]
        while ahead <= length:
            place = self.nodes[at] + (self.nodes[node] - self.nodes[at]) * (ahead / length)
            belief, ahead = belief.measured(place, self.field(place).item()), ahead + self.interval
        return Walk((*walk.path, node), walk.budget - length, ahead - length, belief)

    def interest(self, walk: Walk) -> NDArray[np.bool]:
        """The grid's points where the field may be high."""
        interesting = walk.belief.mean + np.sqrt(walk.belief.variance) >= _INTERESTING
        interesting[: len(self.nodes)] = False
        return interesting

    def trace(self, walk: Walk) -> float:
        """The uncertainty left: the covariance's trace over the regions of high interest."""
        return float(walk.belief.variance @ self.interest(walk))

    def features(self, walk: Walk) -> NDArray[np.float32]:
        """(nodes, FEATURES)"""
        at, count = walk.path[-1], len(self.nodes)
        features = np.empty((count, FEATURES), np.float32)
        features[:, :2] = 2 * self.nodes - 1
        features[:, 2:4] = 3 * (self.nodes - self.nodes[at])
        features[:, 4] = 2 * walk.belief.mean[:count]
        features[:, 5] = 3 * np.sqrt(walk.belief.variance[:count]) - 1
        features[:, 6] = 3 * self.distances[at] - 1
        features[:, 7] = self.distances[1]
        features[:, 8] = (walk.budget - self.distances[at] - self.distances[1]) / 2
        return features


def _roadmap(lengths: Floats, neighbours: int) -> tuple[NDArray[np.bool], Floats]:
    """Edges to each node's nearest, and more until all are connected; and the shortest paths."""
    ranks = lengths.argsort(1).argsort(1)
    while True:
        edges = (np.minimum(ranks, ranks.T) <= neighbours) & (ranks > 0)
        distances = np.where(edges | (ranks == 0), lengths, np.inf)
        for via in range(len(lengths)):
            distances = np.minimum(distances, distances[:, via, None] + distances[via])
        if np.isfinite(distances).all():
            return edges, distances
        neighbours += 1
