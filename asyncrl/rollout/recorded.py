"""What an agent's `setup` has found out about the environment, kept as a nest in the run's folder.

With it, `setup` can run again where the simulator is not installed. A space of a class that
Gymnasium does not have cannot be rebuilt, so its run has no record.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from asyncrl.config.schema import Config, EnvTable
from asyncrl.errors import CheckpointError, RequestError
from asyncrl.nests.codec import from_bytes, to_bytes
from asyncrl.nests.nest import Nest

SPACES = "spaces.msgpack"


@dataclasses.dataclass
class Record:
    env: EnvTable
    """Surveys of any other environment, such as that of the evaluations, are not its concern."""
    seats: list[dict[str, Any]] | None = None
    """For each agent: its name, and the fields of its `Seat`."""
    answers: bool = False
    """Whether it stands in for the environment. If not, it takes note of each survey."""

    def as_bytes(self) -> bytes | None:
        if not self.seats:
            return None
        try:
            return to_bytes([_with_spaces(seat, _described) for seat in self.seats])
        except (TypeError, RequestError):
            return None


_current: contextvars.ContextVar[Record | None] = contextvars.ContextVar("record", default=None)


def record_for(config: Config) -> Record | None:
    record = _current.get()
    return record if record and record.env is config.env else None


@contextlib.contextmanager
def recording(config: Config) -> Iterator[Record]:
    token = _current.set(record := Record(config.env))
    try:
        yield record
    finally:
        _current.reset(token)


@contextlib.contextmanager
def recorded_spaces(config: Config) -> Iterator[None]:
    """Answer surveys from the run's record, if it has one."""
    with recording(config) as record:
        if config.run_dir and (path := config.run_dir / SPACES).exists():
            try:
                seats = from_bytes(path.read_bytes())
                record.seats = [_with_spaces(seat, _rebuilt) for seat in seats]
            except Exception as error:  # Each kind of space has its own errors.
                raise CheckpointError(
                    f"{path} is damaged: {error!r:.200}; without that file, the environment is made"
                ) from None
            record.answers = True
        yield


def _with_spaces(seat: dict[str, Any], convert: Any) -> dict[str, Any]:
    return seat | {name: convert(seat[name]) for name in seat if name.endswith("_space")}


def _described(space: Any) -> Nest:
    """The name of its class, and what `_rebuilt` gives the class."""
    from gymnasium import spaces  # Agents with their own games skip Gymnasium.

    kind = type(space)
    arguments: Any
    if space is None:
        return None
    if kind is spaces.Box:
        bounds = {"low": _briefly(space.low), "high": _briefly(space.high)}
        arguments = bounds | {"shape": space.shape, "dtype": space.dtype.name}
    elif kind is spaces.Discrete:
        own_dtype = {} if space.dtype == np.int64 else {"dtype": space.dtype.name}
        arguments = {"n": int(space.n), "start": int(space.start)} | own_dtype
    elif kind is spaces.MultiDiscrete:
        arguments = {"nvec": space.nvec, "start": space.start, "dtype": space.dtype.name}
    elif kind is spaces.MultiBinary:
        arguments = {"n": space.n}
    elif kind is spaces.Text:
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        arguments = lengths | {"charset": "".join(space.character_list)}
    elif kind is spaces.Dict:
        arguments = [(key, _described(part)) for key, part in space.items()]
    elif kind in (spaces.Tuple, spaces.OneOf):
        arguments = list(map(_described, space.spaces))
    elif kind is spaces.Sequence:
        arguments = _described(space.feature_space), space.stack
    elif kind is spaces.Graph:
        arguments = _described(space.node_space), _described(space.edge_space)
    else:
        raise TypeError(f"cannot describe a {kind.__name__}")
    return kind.__name__, arguments


def _rebuilt(described: Nest) -> Any:
    from gymnasium import spaces

    match described:
        case None:
            return None
        case "Box" | "Discrete" | "MultiDiscrete" | "MultiBinary" | "Text" as name, arguments:
            return getattr(spaces, name)(**arguments)
        case "Dict", parts:
            return spaces.Dict([(key, _rebuilt(part)) for key, part in parts])
        case "Tuple" | "OneOf" as name, parts:
            return getattr(spaces, name)(list(map(_rebuilt, parts)))
        case "Sequence", (features, stack):
            return spaces.Sequence(_rebuilt(features), stack=stack)
        case "Graph", (nodes, edges):
            return spaces.Graph(_rebuilt(nodes), _rebuilt(edges))
    raise ValueError("it has an unknown kind of space")


def _briefly(bound: Any) -> Any:
    """A bound as one number if that says all, as it does for an image."""
    is_uniform = bound.size and bound.dtype.kind != "b" and (bound == bound.flat[0]).all()
    return bound.flat[0].item() if is_uniform else bound
