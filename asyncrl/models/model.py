"""What a server needs from a model."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, Protocol, Self, TypeAlias, runtime_checkable

import numpy as np

from asyncrl.errors import RequestError
from asyncrl.nests.nest import Array, Nest

Weights: TypeAlias = dict[str, Array]


class Pass(NamedTuple):
    """A way in which a model has run a batch."""

    method: str
    device: str
    path: str
    """One of: eager, compiled, captured, compiled and captured."""
    cause: str
    """Why it did not take the path that was asked for. Empty if it did."""


@runtime_checkable
class Model(Protocol):
    """A function of batches with weights that can be replaced.

    The server calls `run` from one thread, and the rest from another. It only ever loads into a
    clone that no batch is using, so `load` need not be atomic. These attributes are optional:

    - `methods`: the names that clients may call besides "forward". Without it, any.
    - `overlap`: how many threads may be in `run` at once.
    - `computes_only`: `run` waits for nothing, so a batch may queue behind the one that runs.
    - `allocate(shape, dtype)`: makes the arrays that rows are gathered in, as `np.empty` does.
    - `abandon()`: called when a batch has hung in `run`, before the next starts on a new thread.
    - `passes`: a `Counter` of each `Pass`, shared by its clones, for the log and the stats.
    """

    def run(self, method: str, args: tuple[Nest, ...], kwargs: dict[str, Nest]) -> Nest:
        """Compute one batch."""

    def weights(self) -> Mapping[str, Any]:
        """The weights, as named arrays or tensors."""

    def load(self, weights: Weights) -> None:
        """Take these weights, which have the names and shapes of `weights()`."""

    def clone(self) -> Self:
        """A copy whose weights are its own."""


class FunctionModel:
    """A bound function: one method, and no weights."""

    methods = ()

    def __init__(self, function: Callable[..., Nest]) -> None:
        self._function = function

    def run(self, method: str, args: tuple[Nest, ...], kwargs: dict[str, Nest]) -> Nest:
        return self._function(*args, **kwargs)

    def weights(self) -> NoReturn:
        raise RequestError("it is a function, and has no weights")

    def load(self, weights: Weights) -> NoReturn:
        self.weights()

    def clone(self) -> Self:
        return self


def as_weights(nest: Nest) -> Weights:
    if not isinstance(nest, dict):
        raise RequestError(f"weights are a dict of named arrays, not a {type(nest).__name__}")
    for name, value in nest.items():
        numeric = isinstance(value, np.ndarray | np.generic | int | float)
        if not (isinstance(name, str) and numeric and np.asarray(value).dtype.kind in "biufc"):
            raise RequestError(f"weights are named numeric arrays, and {name!r} is not one")
    return {name: np.asarray(value) for name, value in nest.items()}


def misfits(expected: Mapping[str, Any], offered: Mapping[str, Any]) -> str:
    """Say how `offered` differs in names and shapes from `expected`. Empty if it fits."""
    found = [f"{name} is missing" for name in expected if name not in offered]
    for name, value in offered.items():
        if name not in expected:
            found.append(f"{name} is unexpected")
        elif (shape := tuple(np.shape(value))) != (wanted := tuple(np.shape(expected[name]))):
            found.append(f"{name} has shape {shape}, not {wanted}")
    return "; ".join(found[:8]) + (f"; and {len(found) - 8} more" if len(found) > 8 else "")
