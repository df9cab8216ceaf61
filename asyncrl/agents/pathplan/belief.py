"""A Gaussian process over the unit square, followed at fixed points."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
LENGTH_SCALE = 0.45
NOISE = 1e-4  # a variance; it also keeps a second measurement of one place well conditioned


def kernel(points: Floats, point: Floats) -> Floats:
    """Matérn 3/2. With a `point` of (n, 1, 2), it has a row for each."""
    across = points[:, 0] - point[..., 0]
    up = points[:, 1] - point[..., 1]
    reach = np.sqrt(across * across + up * up) * (math.sqrt(3) / LENGTH_SCALE)
    return (1 + reach) * np.exp(-reach)


class Belief(NamedTuple):
    """The Gaussian process.

    Each measurement adds a row to a Cholesky factor, so no solve is redone.
    """

    points: Floats
    mean: Floats
    variance: Floats
    places: Floats
    """The places of the measurements."""
    whitener: Floats
    """L⁻¹, where L Lᵀ is the covariance of the measurements."""
    basis: Floats
    """L⁻¹ times their covariance with `points`."""
    surprises: Floats
    """L⁻¹ times the measured values."""

    @classmethod
    def prior(cls, points: Floats) -> "Belief":
        count = len(points)
        empty = (np.zeros(shape) for shape in ((0, 2), (0, 0), (0, count), 0))
        return cls(points, np.zeros(count), np.ones(count), *empty)

    def gains(self, candidates: NDArray[np.int64], wanted: NDArray[np.bool]) -> Floats:
        """How much a measurement at each candidate would lower the `wanted` variances."""
        prior = kernel(self.points[wanted], self.points[candidates, None])
        covariances = prior - self.basis[:, candidates].T @ self.basis[:, wanted]
        return np.square(covariances).sum(1) / (self.variance[candidates] + NOISE)

    def measured(self, place: Floats, value: float) -> "Belief":
        count = len(self.places)
        known = self.whitener @ kernel(self.places, place)
        spread = math.sqrt(max(1 + NOISE - float(known @ known), NOISE))
        row = (kernel(self.points, place) - known @ self.basis) / spread
        surprise = (value - known @ self.surprises) / spread
        whitener = np.zeros((count + 1, count + 1))
        whitener[:count, :count] = self.whitener
        whitener[count] = np.concatenate([-known @ self.whitener, [1]]) / spread
        return Belief(
            self.points,
            self.mean + row * surprise,
            np.maximum(self.variance - row * row, 0),
            np.concatenate([self.places, place[None]]),
            whitener,
            np.concatenate([self.basis, row[None]]),
            np.concatenate([self.surprises, [surprise]]),
        )
