"""`asyncrl eval --instances`: tours of the user's own cities, from `.npy` or TSPLIB files."""

import asyncio
import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import asyncrl
from asyncrl.agents.selfplay.games.tours import Floats, Tour, order_of
from asyncrl.agents.selfplay.loading import problem_of, rules_of
from asyncrl.agents.selfplay.settings import Settings


class Instance(NamedTuple):
    cities: Floats
    """(cities, 2): where they lie on a map."""
    distances: Floats | None = None
    """(cities, cities), if the map does not show them exactly."""


async def evaluate_instances(
    client: asyncrl.Client, config: asyncrl.Config, path: Path
) -> tuple[list[dict[str, float]], dict[str, Any]]:
    """Each instance's figures, in the file's own units, and the extra fields of `--json`."""
    settings: Settings = config.settings
    if settings.game != "tsp":
        raise asyncrl.ConfigError(f'--instances is for the game "tsp", not for {settings.game!r}')
    instances = read_instances(path)
    sized = dataclasses.replace(settings, cities=len(instances[0].cities))
    problem = problem_of(rules_of(sized), sized)
    model = client.model(settings.evaluated)
    rng = np.random.default_rng(config.seed)
    room = asyncio.Semaphore(config.rollout.concurrency)

    async def solve(instance: Instance) -> tuple[dict[str, float], list[int]]:
        async with room:
            fitted, unit = _in_unit_square(instance.cities)
            distances = None if instance.distances is None else instance.distances / (unit or 1)
            start = Tour.of(fitted, distances)
            greedy = await problem.greedy(model, start, rng)
            searched = await problem.searched(model, start, greedy, rng)
            lengths = problem.figures_of(start, greedy, searched)
        return {name: unit * one for name, one in lengths.items()}, order_of(start, searched.moves)

    figures, tours = zip(*await asyncio.gather(*map(solve, instances)), strict=True)
    return list(figures), {"tours": list(tours)}


def _in_unit_square(cities: Floats) -> tuple[Floats, float]:
    """Scale the cities as in training. Also returns the length that 1 then stands for."""
    extent = float(np.ptp(cities, axis=0).max())
    if extent > 0.5 and cities.min() >= 0 and cities.max() <= 1:
        return cities, 1.0
    return (cities - cities.min(0)) / (extent or 1.0), extent


_LEAST_CITIES = 3
_UNITS = {"EUC_2D": 1.0, "CEIL_2D": 1.0, "ATT": 1 / math.sqrt(10)}
"""For each of TSPLIB's distances in the plane, the length of one unit of the coordinates."""
_ON_EARTH = "GEO"
_EARTH_KM = 6378.388  # its radius, as TSPLIB has it
_COORDINATES = "NODE_COORD_SECTION"


def read_instances(path: Path) -> list[Instance]:
    try:
        if path.suffix.lower() != ".npy":
            return [_of_tsplib(path.read_text(encoding="utf-8-sig", errors="replace"))]
        with path.open("rb") as file:
            return list(map(Instance, _checked(np.lib.format.read_array(file))))
    except (OSError, ValueError) as error:
        raise asyncrl.ConfigError(f"cannot read instances from {path}: {error}") from None


def _checked(cities: Floats) -> Floats:
    if cities.dtype.kind not in "iuf":
        raise ValueError(f"its dtype is {cities.dtype}, and not one of real numbers")
    if cities.ndim != 3 or cities.shape[2] != 2 or not len(cities):
        raise ValueError(f"its shape is {cities.shape}, and not (instances, cities, 2)")
    if cities.shape[1] < _LEAST_CITIES:
        raise ValueError(f"a tour needs {_LEAST_CITIES} cities or more, not {cities.shape[1]}")
    if not (is_finite := np.isfinite(cities).all((1, 2))).all():
        raise ValueError(f"instance {is_finite.argmin()} has NaN or infinity")
    return cities.astype(np.float64)


def _of_tsplib(text: str) -> Instance:
    head, has_coordinates, body = text.partition(_COORDINATES)
    pairs = (line.partition(":") for line in head.splitlines())
    fields = {name.strip(): value.strip() for name, _, value in pairs}
    if (problem := fields.get("TYPE", "TSP")).split()[:1] != ["TSP"]:
        raise ValueError(f"its TYPE is {problem!r}, and not TSP")
    if (kind := fields.get("EDGE_WEIGHT_TYPE", "EUC_2D")) not in (kinds := [*_UNITS, _ON_EARTH]):
        raise ValueError(f"its EDGE_WEIGHT_TYPE is {kind!r}, and not one of {', '.join(kinds)}")
    if not has_coordinates:
        raise ValueError(f"it is neither named .npy, nor has TSPLIB's {_COORDINATES}")
    if "FIXED_EDGES_SECTION" in text:
        raise ValueError("it has a FIXED_EDGES_SECTION, which a tour here cannot be held to")
    by_number = {}
    for line in body.lstrip(": \t").splitlines():
        if not (words := line.split()):
            continue
        if words[0] == "EOF" or words[0].rstrip(":").endswith("_SECTION"):
            break
        if len(words) != 3:
            raise ValueError(f"the line {line!r} is not a city's number, x and y")
        if (number := int(words[0])) in by_number:
            raise ValueError(f"it has two cities with the number {number}")
        by_number[number] = float(words[1]), float(words[2])
    cities = [by_number[number] for number in sorted(by_number)]
    if len(cities) != int(fields.get("DIMENSION", len(cities))):
        raise ValueError(f"its DIMENSION is {fields['DIMENSION']}, and it has {len(cities)} cities")
    (places,) = _checked(np.reshape(cities, (1, len(cities), 2)))
    return _on_earth(places) if kind == _ON_EARTH else Instance(places * _UNITS[kind])


def _on_earth(places: Floats) -> Instance:
    """`places` are latitudes and longitudes, written as DEGREES.MINUTES. Lengths are kilometres."""
    degrees = np.trunc(places)
    north, east = np.radians(degrees + (places - degrees) * 100 / 60).T
    points = np.stack(
        [np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], 1
    )
    chords = np.linalg.norm(points[:, None] - points, axis=2)
    # The map is the plane that the cities lie closest to.
    centred = points - points.mean(0)
    axes = np.linalg.svd(centred, full_matrices=False).Vh[:2]
    return Instance(
        _EARTH_KM * centred @ axes.T, _EARTH_KM * 2 * np.arcsin((chords / 2).clip(max=1))
    )
