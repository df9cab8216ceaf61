"""The travelling salesman as a game of one player, on random cities in the unit square."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncrl.agents.selfplay.games.contract import Policy

Floats = NDArray[np.floating[Any]]

# The seven other ways to lay the unit square on itself, as x' = (x - ½) · turn + ½.
_FLIPS = [np.diag(signs) for signs in itertools.product((1, -1), repeat=2)]
_TURNS = np.array([*_FLIPS[1:], *(flip[::-1] for flip in _FLIPS)], np.float32)


class Tour(NamedTuple):
    """A partial tour, which starts at city 0. A move is an index into `left`."""

    cities: Floats
    distances: list[list[float]]
    at: int
    left: tuple[int, ...]
    length: float = 0.0

    @classmethod
    def of(cls, cities: Floats, distances: Floats | None = None) -> "Tour":
        """The distances are those in the plane, unless they are given."""
        if distances is None:
            distances = np.linalg.norm(cities[:, None] - cities, axis=2)
        return cls(cities.astype(np.float32), distances.tolist(), 0, tuple(range(1, len(cities))))

    def visit(self, move: int) -> "Tour":
        """Visit a city.

        If only one is then left, the tour is completed, since there is no choice.
        """
        city = self.left[move]
        left = self.left[:move] + self.left[move + 1 :]
        length = self.length + self.distances[self.at][city]
        if len(left) == 1:
            length += self.distances[city][left[0]] + self.distances[left[0]][0]
            city, left = 0, ()
        return Tour(self.cities, self.distances, city, left, length)

    def points(self) -> Floats:
        """The positions of the current city, the first city, and the cities that are left."""
        return self.cities.take((self.at, 0, *self.left), 0)


class Tours:
    players = 1
    cost = "tour_length"

    def __init__(self, cities: int, has_symmetries: bool = False) -> None:
        self.cities = cities
        self.moves = cities - 1
        self._has_symmetries = has_symmetries

    def start(self, rng: np.random.Generator) -> Tour:
        return Tour.of(rng.random((self.cities, 2)))

    def legal(self, tour: Tour) -> NDArray[np.bool_]:
        return np.arange(self.moves) < len(tour.left)

    def play(self, tour: Tour, move: int) -> Tour:
        return tour.visit(move)

    def outcome(self, tour: Tour) -> float | None:
        return None if tour.left else -tour.length

    def observe(self, tour: Tour) -> Floats:
        """A row for each of its `points`, and then zeros: x, y, 1, and the length so far."""
        rows = np.zeros((self.cities + 1, 4), np.float32)
        points = tour.points()
        rows[: len(points), :2] = points
        rows[: len(points), 2:] = 1, tour.length
        return rows

    def symmetries(self, observation: Floats, policy: Policy) -> Iterable[tuple[Floats, Policy]]:
        """The map's rotations and reflections, under which each move stays the same."""
        if not self._has_symmetries:
            return []
        images = np.tile(observation, (len(_TURNS), 1, 1))
        is_present = observation[:, 2:3]
        images[:, :, :2] = is_present * ((observation[:, :2] - 0.5) @ _TURNS + 0.5)
        return [(image, policy) for image in images]

    def show(self, tour: Tour) -> str:
        places = [f"city {n}: {x:.2f}, {y:.2f}" for n, (x, y) in enumerate(tour.cities)]
        return "\n".join([*places, f"At city {tour.at}, after a length of {tour.length:.3f}."])

    def name_of_move(self, tour: Tour, move: int) -> str:
        return f"city {tour.left[move]}"

    def baselines(self, start: Tour) -> dict[str, float]:
        return {
            "nearest_neighbour_length": nearest_neighbour_length(start),
            "farthest_insertion_length": farthest_insertion_length(start),
        }


def order_of(start: Tour, moves: Sequence[int]) -> list[int]:
    """The cities of a whole tour."""
    left = list(start.left)
    chosen = [left.pop(move) for move in moves]
    return [0, *chosen, *left]


def nearest_neighbour_length(tour: Tour) -> float:
    while tour.left:
        tour = tour.visit(int(np.argmin([tour.distances[tour.at][city] for city in tour.left])))
    return tour.length


def farthest_insertion_length(start: Tour) -> float:
    """The city that is farthest from the tour so far goes in where it adds the least."""
    distances = np.array(start.distances)
    order = [int(distances.max(1).argmax())]
    to_tour, length = distances[order[0]], 0.0
    while to_tour.any():  # Any others lie where a city of the tour does.
        city = int(to_tour.argmax())
        following = np.roll(order, -1)
        added = distances[city, order] + distances[city, following] - distances[order, following]
        order.insert(int(added.argmin()) + 1, city)
        to_tour = np.minimum(to_tour, distances[city])
        length = length + added.min()
    return float(length)
