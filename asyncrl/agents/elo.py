"""Elo ratings of a run's versions, for `asyncrl rate`."""

import math
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_POINTS_PER_NAT = 400 / math.log(10)


async def rate(
    versions: list[int], games: int, points_of: Callable[[int, int, int], Awaitable[float]]
) -> list[dict[str, Any]]:
    """`points_of(one, other, number)` plays the games of a meeting, and gives the points of `one`.

    A win is 1, and a draw ½. `number` counts the meetings.
    """
    points = np.zeros((len(versions), len(versions)))
    for number, (one, other) in enumerate(pairings(len(versions))):
        points[one, other] = await points_of(versions[one], versions[other], number)
        points[other, one] = games - points[one, other]
    played = (points + points.T).sum(1)
    rows = zip(versions, ratings(points), played, strict=True)
    return [{"version": v, "elo": round(float(r), 1), "games": int(n)} for v, r, n in rows]


def pairings(players: int) -> Iterator[tuple[int, int]]:
    """Pair each player with those 1, 2, 4, … places later, so there are far fewer than n² pairs."""
    for first in range(players):
        gap = 1
        while first + gap < players:
            yield first, first + gap
            gap *= 2


def ratings(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Elo ratings, with the first at 0. `points[i, j]` is i's wins against j, plus half the draws.

    Each pair that has met gets one more draw, so that winning every game gives a finite rating.
    """
    points = points + 0.5 * (points + points.T > 0)
    games = points + points.T
    strengths = np.zeros(len(points))
    for _ in range(1000):  # Newton's method, in steps that cannot overshoot far
        chances = 1 / (1 + np.exp(strengths - strengths[:, None]))
        surplus = (points - games * chances).sum(1)
        curvature = games * chances * chances.T
        step = np.linalg.solve((np.diag(curvature.sum(1)) - curvature)[1:, 1:], surplus[1:])
        longest = np.abs(step).max(initial=0)
        strengths[1:] += step / max(1, longest)
        if longest < 1e-9:
            break
    return _POINTS_PER_NAT * strengths
