"""What the network is shown of the roadmap: some nodes, each with a row of features."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncrl.agents.pathplan.belief import Floats
from asyncrl.agents.pathplan.roadmap import GOAL
from asyncrl.agents.pathplan.settings import Settings
from asyncrl.agents.pathplan.world import INTERESTING, Walk, World

_BASIC, _LOCAL = 9, 13
_LANDMARKS = 4  # on each side of the map


def count_features(settings: Settings) -> int:
    return _BASIC + (_LOCAL if settings.view == "local" else 0) + settings.eigenvectors


class Sight(NamedTuple):
    nodes: NDArray[np.int64]
    features: NDArray[np.float32]
    """A row for each node. The first two features are its position, from -1 to 1."""
    at: int
    """The index of the robot's node among them."""
    allowed: NDArray[np.bool]


def view_of(world: World, settings: Settings) -> "WholeView":
    return (LocalView if settings.view == "local" else WholeView)(world, settings)


class WholeView:
    def __init__(self, world: World, settings: Settings) -> None:
        self._world = world
        self._positions = world.roadmap.positions(settings.eigenvectors)

    def look(self, walk: Walk, moves: NDArray[np.int64]) -> Sight:
        at = walk.path[-1]
        nodes = np.arange(len(self._world.nodes))
        basic = self._basic(walk, nodes, self._world.roadmap.distances[at])
        return Sight(nodes, self._features(nodes, basic), at, np.isin(nodes, moves))

    def _basic(self, walk: Walk, nodes: NDArray[np.int64], distances: Floats) -> list[Floats]:
        places, to_goal = self._world.nodes[nodes].T, self._world.roadmap.to_goal[nodes]
        return [
            *(2 * places - 1),
            *(3 * (places - self._world.nodes[walk.path[-1], :, None])),
            2 * walk.belief.mean[nodes],
            3 * np.sqrt(walk.belief.variance[nodes]) - 1,
            3 * distances - 1,
            to_goal,
            (walk.budget - distances - to_goal) / 2,
        ]

    def _features(self, nodes: NDArray[np.int64], columns: list[Floats]) -> NDArray[np.float32]:
        return np.concatenate([np.array(columns, np.float32).T, self._positions[nodes]], axis=1)


class LocalView(WholeView):
    """Shows the robot's node, the goal, landmarks across the map, and the allowed neighbours.

    So a step costs the same on a roadmap of any size.
    """

    def __init__(self, world: World, settings: Settings) -> None:
        super().__init__(world, settings)
        axis = (np.arange(_LANDMARKS) + 0.5) / _LANDMARKS
        lattice = np.stack(np.meshgrid(axis, axis), 2).reshape(-1, 1, 2)
        self._landmarks = np.square(world.nodes - lattice).sum(2).argmin(1)

    def look(self, walk: Walk, moves: NDArray[np.int64]) -> Sight:
        world, at = self._world, walk.path[-1]
        nodes = np.concatenate([[at, GOAL], self._landmarks, moves])
        allowed = np.arange(len(nodes)) >= len(nodes) - len(moves)
        distances, previous = world.roadmap.lengths[at, nodes], walk.path[-2:][0]
        directions = (world.nodes[nodes] - world.nodes[at]) / (distances[:, None] + 1e-9)
        last_step = world.nodes[at] - world.nodes[previous]
        mean = walk.belief.mean[nodes]
        deviation = np.sqrt(walk.belief.variance[nodes])
        interest = world.interest(walk)
        gains = walk.belief.gains(moves, interest)
        trace_per_point = walk.belief.variance @ interest / len(world.grid)
        local: list[Any] = [
            allowed,
            nodes == GOAL,
            nodes == previous,
            mean + deviation >= INTERESTING,
            np.minimum(world.nodes[nodes], 1 - world.nodes[nodes]).min(1) * 5,  # to the map's edge
            directions @ last_step / (math.hypot(*last_step) + 1e-9),
            np.exp(-2 * np.maximum(walk.budget - distances - world.roadmap.to_goal[nodes], 0)),
            np.full(len(nodes), math.log(trace_per_point + 1e-4) / 2 + 1),
            np.full(len(nodes), walk.until_measurement / world.interval),
            *_compared([deviation[allowed], mean[allowed], distances[allowed], gains], len(nodes)),
        ]
        features = self._features(nodes, self._basic(walk, nodes, distances) + local)
        return Sight(nodes, features, 0, allowed)


def _compared(columns: list[Floats], count: int) -> Floats:
    """Standardise the neighbours' features, which differ only a little. Other nodes get zeros."""
    gaps = np.array(columns)
    gaps -= gaps.mean(1, keepdims=True)
    compared = np.zeros((len(gaps), count))
    compared[:, count - gaps.shape[1] :] = gaps / np.sqrt(
        np.square(gaps).mean(1, keepdims=True) + 1e-12
    )
    return compared
