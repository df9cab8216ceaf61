"""Any Gymnasium observation as a vector and images of fixed shapes, without torch."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, iterate
from numpy.typing import NDArray

import asyncrl
from asyncrl.agents.spaces.images import image_layout, image_reader, rows_of

Features = tuple[Any, ...]
"""What an actor sends for a batch of observations: a tuple of arrays, with a row for each."""
Path = tuple[Any, ...]
ColumnAt = Callable[[Path], Any]
"""A function that gives one part of a batch of observations, with a value for each row."""
_Read = Callable[[Any], NDArray[Any]]
"""A function from the values of one part of a space to an array with a row for each value."""

FIXED = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
"""The spaces whose values are arrays of one shape."""
NO_VECTOR = "it is for vector observations, and the environment has only images"
_ORDERS_CHARACTERS = tuple(map(int, gymnasium.__version__.split(".")[:2])) >= (1, 4)


class Reader:
    """Turns a space's observations into features."""

    space: spaces.Space[Any]

    def __call__(self, observations: Any) -> Features:
        """Read a batch as `Seats` gives it: in columns, or as an array of objects."""
        if isinstance(observations, np.ndarray) and observations.dtype == object:
            return self.stack(observations)
        return self.read(lambda path: part_at(observations, path))

    def stack(self, observations: Sequence[Any] | NDArray[np.object_]) -> Features:
        """Read a list of observations as the environment gives them."""
        return self.read(lambda path: [part_at(one, path) for one in observations])

    def read(self, column_at: ColumnAt) -> Features:
        raise NotImplementedError


class Observations(Reader):
    """For the built-in networks: a `float32` vector, then each image with its channels first."""

    def __init__(self, space: spaces.Space[Any], channel_axis: str = "auto") -> None:
        self.space = space
        self.channel_axis = channel_axis
        self._vectors: list[tuple[Path, _Read]] = []
        self._images: list[tuple[Path, _Read]] = []
        self.image_shapes: list[tuple[int, ...]] = []
        self.image_scales: list[float] = []
        """The largest value of each image, or 1 if it has none."""
        self.vector_size = 0
        for path, part in parts_of(space):
            if isinstance(part, spaces.Box) and (layout := image_layout(part, channel_axis)):
                reader = image_reader(part, layout)
                self._images.append((path, reader))
                self.image_shapes.append(reader([part.low]).shape[1:])
                largest = float(np.abs([part.low, part.high], dtype=np.float64).max())
                self.image_scales.append(largest if 0 < largest < 1e6 else 1.0)
            else:
                size, reader = vector_reader(part, path)
                self._vectors.append((path, reader))
                self.vector_size += size
        if not (self._images or self.vector_size):
            raise asyncrl.ConfigError(f"the observation space {space} has nothing to observe")

    @property
    def columns(self) -> int:
        return 1 + len(self._images)

    @property
    def is_revised(self) -> bool:
        """Whether `channel_axis = "shorter"` reads one of its images along other axes."""
        return any(
            image_layout(part, self.channel_axis) != image_layout(part, "shorter")
            for _, part in parts_of(self.space)
            if isinstance(part, spaces.Box)
        )

    def read(self, column_at: ColumnAt) -> Features:
        images = [read(column_at(path)) for path, read in self._images]
        vectors = [read(column_at(path)) for path, read in self._vectors]
        if not vectors:
            return np.empty((len(images[0]), 0), np.float32), *images
        vector = vectors[0] if len(vectors) == 1 else np.concatenate(vectors, 1)
        return vector.astype(np.float32, copy=False), *images


def parts_of(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            yield from parts_of(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from parts_of(part, (*path, index))
    else:
        yield path, space


def has_key(space: Any, key: str) -> bool:
    return isinstance(space, spaces.Dict) and key in space.spaces


def structured_as(space: Any, leaves: Iterator[Any]) -> Any:
    """Put values in the order of `parts_of` into the space's dicts and tuples."""
    if isinstance(space, spaces.Dict):
        parts = {key: structured_as(space[key], leaves) for key in sorted(space.spaces, key=str)}
        return {key: parts[key] for key in space.spaces}
    if isinstance(space, spaces.Tuple):
        return tuple([structured_as(part, leaves) for part in space.spaces])
    return next(leaves)


def part_at(observation: Any, path: Path) -> Any:
    for key in path:
        observation = observation[key]
    return observation


def without(space: spaces.Dict, keys: Sequence[str]) -> spaces.Dict:
    return spaces.Dict([(key, part) for key, part in space.items() if key not in keys])


def name_of(path: Path) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in path)


def vector_reader(space: Any, path: Path) -> tuple[int, _Read]:
    """Discrete values become one-hot. Those of varying length become their mean and their count.

    `path` is the space's place in the observation, for errors.
    """
    if isinstance(space, spaces.Sequence):
        return _pooled(space.feature_space, space.stack, path)
    if isinstance(space, spaces.Graph):
        node_size, nodes = _pooled(space.node_space, True, path)
        if space.edge_space is None:
            return node_size, lambda graphs: nodes([graph[0] for graph in graphs])
        edge_size, edges = _pooled(space.edge_space, True, path)
        return node_size + edge_size, lambda graphs: np.hstack(
            [nodes([graph[0] for graph in graphs]), edges([graph[1] for graph in graphs])]
        )
    try:
        size = spaces.flatdim(space)
    except (NotImplementedError, ValueError):
        raise asyncrl.ConfigError(
            f"the built-in network cannot read {name_of(path)}, whose space is {space}; leave it "
            "out with Gymnasium's FilterObservation, turn it into numbers in a wrapper, or give "
            "ppo or dqn a settings.network with a collate"
        ) from None
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return size, _one_hot(space, path)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return size, lambda values: rows_of(values, (size,))
    space = _with_ordered_characters(space)
    return size, lambda values: np.array([spaces.flatten(space, value) for value in values])


def _with_ordered_characters(space: Any) -> Any:
    """Before Gymnasium 1.4, a Text numbers its characters differently in each process."""
    if isinstance(space, spaces.OneOf | spaces.Tuple):
        return type(space)(map(_with_ordered_characters, space.spaces))
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _with_ordered_characters(one)) for key, one in space.items()])
    if not isinstance(space, spaces.Text) or _ORDERS_CHARACTERS:
        return space
    space = copy.copy(space)
    space._char_index = {one: np.int32(index) for index, one in enumerate(space.characters)}
    return space


def _one_hot(space: Any, path: Path) -> _Read:
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.intp)
    starts = np.ravel(space.start).astype(np.intp)
    offsets = np.cumsum(sizes) - sizes
    width = int(sizes.sum())

    def read(values: Any) -> NDArray[Any]:
        chosen = rows_of(values, sizes.shape).astype(np.intp) - starts
        if (is_outside := (chosen < 0) | (chosen >= sizes)).any():
            value = (chosen + starts)[is_outside][0]
            raise asyncrl.ConfigError(f"{name_of(path)} holds {value}, which is not in {space}")
        rows = np.zeros((len(chosen), width), np.float32)
        rows[np.arange(len(chosen))[:, None], chosen + offsets] = 1
        return rows

    return read


def _pooled(space: Any, is_stacked: bool, path: Path) -> tuple[int, _Read]:
    """Reads sets of items. If `is_stacked`, a set is in columns, as a vector's observations are."""
    parts = [(inner, *vector_reader(part, path)) for inner, part in parts_of(space)]
    size = sum(size for _, size, _ in parts)
    batched = batch_space(space) if is_stacked and not isinstance(space, FIXED) else None

    def pool(items: Any) -> NDArray[Any]:
        if items is not None and batched is not None:
            items = list(iterate(batched, items))
        if items is None or not len(items):
            return np.zeros(size + 1)
        columns = [
            read([part_at(item, inner) for item in items] if inner else items)
            for inner, _, read in parts
        ]
        return np.append(np.hstack(columns).mean(0, np.float64), math.log1p(len(items)))

    return size + 1, lambda values: np.array([pool(items) for items in values])


def has_only_images(config: asyncrl.Config) -> bool:
    """Always False for an `env.factory`, which may be too slow to make only for a warning."""
    return bool(config.env.id) and not Observations(config.spaces()[0]).vector_size


def pad(rows: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Stack, with zeros after each row, up to the longest."""
    padded = np.zeros((len(rows), max(map(len, rows)), *rows[0].shape[1:]), rows[0].dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
