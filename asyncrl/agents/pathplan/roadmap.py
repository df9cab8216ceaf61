"""The graph that the robot moves on."""

import functools

import numpy as np
from numpy.typing import NDArray

from asyncrl.agents.pathplan.belief import Floats

START, GOAL = 0, 1


class Roadmap:
    """Edges join each node with its nearest `neighbours`, and with more until all are connected."""

    def __init__(self, nodes: Floats, neighbours: int) -> None:
        self.nodes = nodes
        x, y = nodes.T
        self.lengths = np.sqrt(np.square(x[:, None] - x) + np.square(y[:, None] - y))
        """The straight-line distance between any two nodes."""
        while True:
            self.edges = _edges_to_nearest(self.lengths, neighbours)
            self.to_goal = self._distances_to_goal()
            if np.isfinite(self.to_goal).all():
                break
            neighbours += 1

    @functools.cached_property
    def distances(self) -> Floats:
        """The length of the shortest path between any two nodes. It takes cubic time."""
        distances = np.where(self.edges, self.lengths, np.inf)
        np.fill_diagonal(distances, 0)
        for via in range(len(distances)):
            distances = np.minimum(distances, distances[:, via, None] + distances[via])
        return distances

    def positions(self, count: int) -> Floats:
        """The normalised Laplacian's first non-trivial eigenvectors, as (nodes, count).

        A graph with fewer is padded with zeros.
        """
        positions = np.zeros((len(self.nodes), count), np.float32)
        if count:
            scales = self.edges.sum(1) ** -0.5
            laplacian = np.eye(len(scales)) - scales[:, None] * self.edges * scales
            vectors = np.linalg.eigh(laplacian)[1][:, 1 : count + 1]
            positions[:, : vectors.shape[1]] = vectors
        return positions

    def _distances_to_goal(self) -> Floats:
        """Each node's shortest distance to the goal, by Bellman-Ford."""
        sources, targets = self.edges.nonzero()
        lengths = self.lengths[sources, targets]
        distances = np.full(len(self.nodes), np.inf)
        distances[GOAL] = 0
        while True:
            shorter = distances.copy()
            np.minimum.at(shorter, sources, distances[targets] + lengths)
            if np.array_equal(shorter, distances):
                return distances
            distances = shorter


def _edges_to_nearest(lengths: Floats, neighbours: int) -> NDArray[np.bool]:
    rank = min(neighbours, len(lengths) - 1)
    is_near = lengths <= np.partition(lengths, rank, axis=1)[:, rank, None]
    np.fill_diagonal(is_near, False)
    return is_near | is_near.T
