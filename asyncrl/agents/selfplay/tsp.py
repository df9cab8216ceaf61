"""The travelling-salesman duel: two players tour the same cities, and the shorter tour wins.

Neither player's moves change what the other can do. So the opponent, who is greedy, makes all of
its moves first, and the searching player knows the length to beat.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import asyncrl
from asyncrl import search
from asyncrl.agents.parts.padding import pad
from asyncrl.agents.selfplay.game import Positions, positions
from asyncrl.agents.selfplay.settings import Settings

Floats = NDArray[np.floating[Any]]
_TIE = 1e-6


class Tour(NamedTuple):
    """It starts at city 0. An action is a place in `left`."""

    cities: Floats
    distances: list[list[float]]
    at: int
    left: tuple[int, ...]
    length: float = 0.0
    to_beat: float = 0.0

    @classmethod
    def of(cls, cities: Floats) -> "Tour":
        distances = np.linalg.norm(cities[:, None] - cities, axis=2).tolist()
        return cls(cities.astype(np.float32), distances, 0, tuple(range(1, len(cities))))

    def visit(self, action: int) -> "Tour":
        """The last city and the way home are no choice, so they follow at once."""
        city, left = self.left[action], self.left[:action] + self.left[action + 1 :]
        length = self.length + self.distances[self.at][city]
        if len(left) == 1:
            length += self.distances[city][left[0]] + self.distances[left[0]][0]
            city, left = 0, ()
        return Tour(self.cities, self.distances, city, left, length, self.to_beat)

    def inputs(self) -> tuple[Floats, float]:
        """This city, the first and those left; and the length that the rest may have."""
        return self.cities.take((self.at, 0, *self.left), 0), self.to_beat - self.length

    def result(self) -> float:
        lead = self.to_beat - self.length
        return float(lead > _TIE) - float(lead < -_TIE)


def collate(calls: Sequence[tuple[Any, ...]], length: int | None = None) -> tuple[Any, ...]:
    points, allowances = zip(*calls, strict=True)
    return pad(points, length), np.array([len(p) for p in points]), np.array(allowances, np.float32)


def split(output: Any, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    logits, values = (part.float().numpy() for part in output)
    rows = zip(logits, values.tolist(), calls, strict=True)
    return [(row[: len(points) - 2], value) for row, value, (points, _) in rows]


async def greedy_length(model: asyncrl.ModelHandle, tour: Tour) -> float:
    while tour.left:
        logits, _ = await model(*tour.inputs())
        tour = tour.visit(logits.argmax())
    return tour.length


def nearest_neighbour_length(tour: Tour) -> float:
    while tour.left:
        tour = tour.visit(int(np.argmin([tour.distances[tour.at][city] for city in tour.left])))
    return tour.length


async def _node(model: asyncrl.ModelHandle, tour: Tour, action: int | None = None) -> search.Node:
    tour = tour if action is None else tour.visit(action)
    if not tour.left:
        return search.Node(tour, reward=tour.result())
    return search.Node(tour, *await model(*tour.inputs()))


class Duel:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def training_game(
        self, model: asyncrl.ModelHandle, opponent: asyncrl.ModelHandle, rng: np.random.Generator
    ) -> tuple[Positions, float]:
        settings, tour = self._settings, self._new_tour(rng)
        tour = tour._replace(to_beat=await greedy_length(opponent, tour))
        expand, inputs, policies = functools.partial(_node, model), [], []
        while tour.left:
            found = await search.gumbel(
                await _node(model, tour),
                expand,
                min(settings.simulations, len(tour.left) ** 2),
                rng,
                considered=settings.considered,
            )
            inputs.append(tour.inputs())
            policies.append(found.policy)
            tour = tour.visit(found.action)
        results = [tour.result()] * len(inputs)
        return positions(collate(inputs), pad(policies), results), tour.result()

    async def arena_game(
        self, model: asyncrl.ModelHandle, opponent: asyncrl.ModelHandle, seed: int
    ) -> float:
        return -await greedy_length(model, self._new_tour(np.random.default_rng(seed)))

    async def evaluation_game(
        self, model: asyncrl.ModelHandle, rng: np.random.Generator
    ) -> dict[str, float]:
        tour = self._new_tour(rng)
        length = await greedy_length(model, tour)
        return {
            "return": -length,
            "mean_tour_length": length,
            "nearest_neighbour_length": nearest_neighbour_length(tour),
        }

    def _new_tour(self, rng: np.random.Generator) -> Tour:
        return Tour.of(rng.random((self._settings.cities, 2)))
