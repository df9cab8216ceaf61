"""Checking what an environment returns: observations against their space, and rewards.

Spaces are told apart by their attributes, since an environment need not be Gymnasium's.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from asyncrl.errors import ConfigError
from asyncrl.nests.nest import is_array_like, leaves, plain

Shapes: TypeAlias = tuple[int, ...] | dict[Any, "Shapes"] | list["Shapes"] | None
"""An array's shape, the shapes of a Dict's or a Tuple's parts, or None if any will do."""

NUMBERS = frozenset([float, int, np.float64, np.float32, np.int64, np.int32])
"""The usual types of a reward, which need no closer look."""

LARGEST_REWARD = float(np.finfo(np.float32).max)
"""Agents keep rewards as float32, in which any larger reward is infinite."""

Casts: TypeAlias = np.dtype[Any] | dict[Any, "Casts"] | None
"""The dtype that `Seats` casts an array to, or the dtypes of a Dict's or a Tuple's parts."""


class ObservationCheck:
    """Finds what is wrong with the observations of one space. `rows` are a batch's leading axes."""

    def __init__(
        self, space: Any, name: str = "the observation", rows: tuple[int, ...] = ()
    ) -> None:
        self.shapes = _shapes_of(space, rows)
        self._casts = casts_of(space)
        self.name = name

    def misfit(self, observation: Any) -> str | None:
        """How the observation's shapes differ from its space's, if they do."""
        if _plain_shape(observation) == self.shapes:
            return None
        return next(_misfits(observation, self.shapes, self.name), None)

    def not_finite(self, observation: Any, after_cast: bool) -> str | None:
        """Returns "NaN" or "infinity", if the observation holds either.

        A cast to the space's dtype can bring them out: None becomes NaN, and 1e39 infinity.
        """
        return not_finite(_as_cast(observation, self._casts) if after_cast else observation)


def _shapes_of(space: Any, rows: tuple[int, ...]) -> Shapes:
    if isinstance(space, Mapping):
        return {key: _shapes_of(part, rows) for key, part in space.items()}
    if _is_tuple(space):
        return [_shapes_of(part, rows) for part in space]
    shape = getattr(space, "shape", None)
    return rows + shape if isinstance(shape, tuple) else None


def casts_of(space: Any) -> Casts:
    """Only floats are cast. A cast to integers might change values, so it gives None for those."""
    if isinstance(space, Mapping):
        return {key: casts_of(part) for key, part in space.items()}
    if _is_tuple(space):
        return dict(enumerate(map(casts_of, space)))
    dtype = getattr(space, "dtype", None)
    return dtype if dtype in (np.float32, np.float64) else None


def _is_tuple(space: Any) -> bool:
    return hasattr(space, "spaces") and hasattr(space, "index")  # A OneOf has spaces too.


def _as_cast(observation: Any, casts: Casts) -> Any:
    if isinstance(casts, dict):
        return [_as_cast(observation[key], part) for key, part in casts.items()]
    return observation if casts is None else np.asarray(observation, casts)


def _plain_shape(value: Any) -> Any:
    """The shape of an array or of an int, or else None. A quick test that avoids `_misfits`."""
    return () if type(value) is int else getattr(value, "shape", None)


def _misfits(observation: Any, shapes: Shapes, name: str) -> Iterator[str]:
    """How an observation differs from its space. Flattening and axes of length 1 are allowed."""
    if isinstance(shapes, dict | list):
        for key, part in shapes.items() if isinstance(shapes, dict) else enumerate(shapes):
            try:
                value = observation[key]
            except (LookupError, TypeError):
                yield f"{name} has no [{key!r}], though its space has"
            else:
                if _plain_shape(value) != part:
                    yield from _misfits(value, part, f"{name}[{key!r}]")
    elif shapes is not None:
        shape = _shape_of(observation)
        if shape is None or not _is_alike(shape, shapes):
            has = "no one shape" if shape is None else f"shape {shape}"
            yield f"{name} has {has}, but its space declares {shapes}"


def _shape_of(value: Any) -> tuple[int, ...] | None:
    try:
        return tuple(np.shape(value))
    except ValueError:  # a ragged list
        return None


def _is_alike(shape: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    ours, theirs = ([size for size in sizes if size != 1] for sizes in (shape, declared))
    is_flat = min(len(ours), len(theirs)) == 1
    return ours == theirs or (is_flat and math.prod(ours) == math.prod(theirs))


def not_finite(observation: Any) -> str | None:
    is_few = type(observation) is np.ndarray and observation.ndim == 1 and len(observation) <= 32
    # For so few numbers Python is quicker than NumPy. Their sum is finite only if each is.
    if is_few and (observation.dtype.kind != "f" or math.isfinite(sum(observation.tolist()))):
        return None
    found = None
    total: Any
    for leaf in leaves(observation):
        if type(leaf) is not np.ndarray and type(leaf) not in NUMBERS and is_array_like(leaf):
            leaf = plain(leaf)
        if type(leaf) is np.ndarray:
            # A sum of squares costs less than `isfinite(...).all()`, but it may overflow.
            total = np.vdot(leaf, leaf) if leaf.dtype.kind == "f" else 0
        else:
            total = leaf if isinstance(leaf, float | np.floating) else 0
        if math.isnan(total):
            return "NaN"
        if math.isinf(total) and np.isinf(leaf).any():
            found = "infinity"
    return found


def one_reward(reward: Any) -> float:
    """The reward as a float. An array or a list with one item counts as that item."""
    shape = _shape_of(reward)
    try:
        while isinstance(reward, list | tuple):
            (reward,) = reward
        if is_array_like(reward) and not hasattr(reward, "item"):
            reward = np.asarray(reward)
        return float(reward.item() if hasattr(reward, "item") else reward)
    except (TypeError, ValueError, RuntimeError):
        got = f"of shape {shape}" if shape else f"{reward!r:.80}"
        raise ValueError(f"the reward must be one number, not {got}") from None


def one_each(name: str, values: Any, count: int, dtype: type) -> Any:
    """A vector environment's rewards or flags, as an array with one for each member."""
    shape = _shape_of(values)
    if shape is None or math.prod(shape) != count:
        raise ValueError(f"the {name} must have shape ({count},), one for each member, not {shape}")
    return np.asarray(values, dtype).reshape(count)


def recorded_returns(info: Any, ended: Any) -> list[float]:
    """The returns that `RecordEpisodeStatistics` has put into a step's info.

    `ended` has a flag for each member of a vector, or one flag for a single environment.
    """
    if not isinstance(info, Mapping):
        return []
    episode = info.get("episode")
    if not isinstance(episode, Mapping) or "r" not in episode:
        return recorded_returns(info.get("final_info"), ended)
    returns = np.ravel(episode["r"])
    if returns.dtype.kind not in "fiu" or len(returns) != len(ended):
        return []
    return returns[np.logical_and(ended, info.get("_episode", True))].tolist()


def metric_in(info: Any, key: str) -> float | None:
    value = info.get(key) if isinstance(info, Mapping) else None
    if value is None:
        return None
    number = np.asarray(value)
    if number.size != 1 or number.dtype.kind not in "biuf":
        raise ConfigError(f"env.metrics needs one number, and info[{key!r}] is {value!r:.80}")
    return float(number.item())
