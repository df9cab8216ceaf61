"""What a server needs from a model."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn, Protocol, Self, TypeAlias, runtime_checkable

import numpy as np

from asyncrl.errors import RequestError
from asyncrl.models.history import Arrays
from asyncrl.nests.nest import Array, Nest, leaves, snapshot

Weights: TypeAlias = dict[str, Any]
"""Numeric arrays, by name. A name that ends in `_extra_state`, as in torch, may have any nest."""

_WRAPPERS = ("_orig_mod", "module")
"""The parts that `torch.compile` and `DistributedDataParallel` add to the names of weights."""


class Pass(NamedTuple):
    """A way in which a model has run a batch."""

    method: str
    device: str
    path: str
    """One of: eager, compiled, captured, compiled and captured."""
    cause: str
    """Why the batch did not take the path that was asked for. Empty if it did."""


@runtime_checkable
class Model(Protocol):
    """A function of batches, with weights that can be replaced.

    The server calls `run` from one thread and the other methods from another. For an inline key it
    calls all of them from its loop. It only loads into a clone that no batch is using, so `load`
    need not be atomic. A model may also have any of the attributes of `Traits`.
    """

    def run(self, method: str, args: tuple[Nest, ...], kwargs: dict[str, Nest]) -> Nest:
        """Compute one batch."""

    def weights(self) -> Mapping[str, Any]:
        """The weights, as named arrays or tensors."""

    def load(self, weights: Weights) -> None:
        """Take these weights, which have the names and shapes of `weights()`."""

    def clone(self) -> Self:
        """A copy whose weights are its own."""


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Traits:
    """The attributes that a `Model` may have besides its four methods, with their defaults.

    They are not members of the protocol, since `isinstance` would then require each of them.
    """

    methods: Iterable[str] | None = None
    """The names that clients may call besides "forward". None allows any."""
    overlap: int = 1
    """How many threads may be in `run` at once."""
    computes_only: bool = False
    """True if `run` never waits for anything, so that a batch may queue behind the running one."""
    allocate: Callable[[tuple[int, ...], np.dtype[Any]], Array] = np.empty
    """Takes a shape and a dtype, and makes an array that rows are gathered in."""
    abandon: Callable[[], None] = lambda: None
    """Called when a batch has hung in `run`, before the next starts on a new thread."""
    passes: Mapping[Pass, int] = dataclasses.field(default_factory=dict)
    """How many batches ran in each way, for the log and the stats. Its clones share it."""
    read_only: str = ""
    """If it is not empty, `publish` is refused with this reason."""
    entry_arrays: Arrays | None = None
    """How it holds a `History` on its device. If set, `run` gets `BatchEntries` as `past`."""

    @classmethod
    def of(cls, model: object) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(**{name: getattr(model, name) for name in names if hasattr(model, name)})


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


def is_extra_state(name: str) -> bool:
    """Whether torch gives this name to the result of a module's `get_extra_state`."""
    return name.rpartition(".")[2] == "_extra_state"


def is_numeric_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def as_weights(nest: Nest) -> Weights:
    if not isinstance(nest, dict):
        raise RequestError(f"weights are a dict of named arrays, not a {type(nest).__name__}")
    weights = {}
    for name, value in nest.items():
        if not (isinstance(name, str) and is_extra_state(name)):
            value = np.asarray(value) if isinstance(value, np.generic | int | float) else value
            if not (isinstance(name, str) and is_numeric_array(value)):
                raise RequestError(f"weights are named numeric arrays, and {name!r} is not one")
        weights[name] = value
    return weights


def with_extra_state(current: Mapping[str, Any], offered: Weights) -> Weights:
    """The offered weights, and a copy of the current extra state that they leave out."""
    left_out = [name for name in current if is_extra_state(name) and name not in offered]
    return offered | {name: snapshot(current[name]) for name in left_out}


def renamed_to_fit(expected: Mapping[str, Any], offered: Weights) -> Weights:
    """The offered weights under the expected names, if only torch's wrappers make those differ."""
    # Wrappers of the whole come off first, since a module may call a part of its own "module".
    inner = offered
    while not inner.keys() <= expected.keys():
        outermost = {name.partition(".")[0] for name in inner}
        if len(outermost) > 1 or outermost.isdisjoint(_WRAPPERS):
            break
        inner = {name.partition(".")[2]: value for name, value in inner.items()}
    else:
        return inner
    names = {_unwrapped(name): name for name in expected}
    renamed = {names.get(_unwrapped(name), name): value for name, value in offered.items()}
    is_one_to_one = len(names) == len(expected) and len(renamed) == len(offered)
    return renamed if is_one_to_one else offered


def _unwrapped(name: str) -> str:
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), last])


def misfits(expected: Mapping[str, Any], offered: Mapping[str, Any]) -> str:
    """Say how `offered` differs in names and shapes from `expected`. Empty if it fits.

    Extra state may have any shape, and may be left out.
    """
    missing = [name for name in expected if name not in offered and not is_extra_state(name)]
    found = []
    for name, value in offered.items():
        if name not in expected:
            found.append(f"{name} is unexpected")
        elif is_extra_state(name):
            continue
        elif (shape := tuple(np.shape(value))) != (wanted := tuple(np.shape(expected[name]))):
            found.append(f"{name} has shape {shape}, not {wanted}")
    found += [f"{name} is missing" for name in missing]
    return "; ".join(found[:8]) + (f"; and {len(found) - 8} more" if len(found) > 8 else "")


def refuse_divergence(weights: Weights, current: Mapping[str, Any]) -> None:
    """Refuse NaN and infinity.

    An array that had infinities already, such as a mask, may keep them. So may extra state, where
    they often mean "none yet". Only the arrays of extra state are checked.
    """
    for name, value in weights.items():
        for array in filter(is_numeric_array, leaves(value)):
            if array.dtype.kind not in "fc" or np.isfinite(array).all():
                continue
            found = "NaN" if np.isnan(array).any() else "infinity"
            if found == "NaN" or not _may_be_infinite(name, current):
                raise RequestError(f"{name} holds {found}; the learner may have diverged")


def _may_be_infinite(name: str, current: Mapping[str, Any]) -> bool:
    return is_extra_state(name) or not np.isfinite(snapshot(current[name])).all()
