"""The bodies of requests and replies that have several fields. Both sides use these records.

A record travels as a tuple of its fields, in order: the sender encodes `record.as_nest()`, and the
receiver calls `read`. A request's record is named after its `Op`. A body of one value, such as a
count or a version, travels as that value and has no record.

Two kinds of field are typed `Any`, so that `read` leaves them untouched. A user's nest must be
neither copied nor changed. A user's argument is checked by its service, which gives a better error.
"""

from typing import Any, Literal, TypeVar, overload

import msgspec
import numpy as np

from asyncrl.errors import RequestError
from asyncrl.nests.nest import Nest

T = TypeVar("T")


class Body(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    def as_nest(self) -> tuple[Nest, ...]:
        return msgspec.structs.astuple(self)


@overload
def read(kind: type[T], nest: Nest, what: str) -> T: ...
@overload
def read(kind: object, nest: Nest, what: str) -> Any: ...
def read(kind: Any, nest: Nest, what: str) -> Any:
    """The nest as a record, or as any other type that msgspec knows. `what` names it in errors."""
    try:
        return msgspec.convert(nest, kind)
    # Before 0.23, msgspec takes an array for a mapping, and fails on it with the last two.
    except (msgspec.ValidationError, IndexError, AttributeError) as error:
        raise RequestError(f"{what} is malformed: {error}") from None


# Requests


class ServerCheckpoint(Body, frozen=True):
    store: dict[Any, Nest]
    """Keys to set in the store, in the same step as the checkpoint."""
    name: Any
    """A string or None. The newest checkpoint of each name is never pruned."""


class FunctionCall(Body, frozen=True):
    args: tuple[Nest, ...]
    kwargs: dict[str, Nest]


class ModelWithdraw(Body, frozen=True):
    call: int
    """The id of a model call that has no answer yet."""
    rows: list[int]
    """The rows of that call that no one waits for."""


class QueueFill(Body, frozen=True):
    slot: int
    """The id of the `queue.reserve` that holds the room."""
    item: Nest


class StoreIncrement(Body, frozen=True):
    key: Any
    """A string."""
    amount: Any
    """A number, Python's or NumPy's."""


class StoreWait(Body, frozen=True):
    key: Any
    """A string."""
    condition: dict[str, Nest]
    """It has `equals` or `at_least`, or is empty if the key need only exist."""


class _ReplayState(msgspec.Struct):
    """The fields of a `Replay.state_dict()` that `add_state` reads."""

    batches: list[Nest]
    packed: list[np.ndarray]
    priorities: np.ndarray
    episodes: np.ndarray


class ReplayAdd(Body, frozen=True):
    form: Literal["item", "many", "episode", "buffer"]
    """Which method takes the items: `add`, `add_many`, `add_episode` or `add_state`."""
    items: Nest
    priorities: Any
    """A number, one for each item, or None for the highest so far."""

    def __post_init__(self) -> None:
        if self.form == "buffer":
            state = read(_ReplayState, self.items, "the replay's state")
            are_pairs = state.episodes.dtype.kind == "i" and state.episodes.shape[1:] == (2,)
            if not are_pairs or state.priorities.ndim != 1:
                raise RequestError("a replay's state needs a row of priorities, and integer pairs")


class ReplaySample(Body, frozen=True):
    """The arguments of `Replay.sample`. The reply is the fields of a `Sample`."""

    n: Any
    beta: Any
    window: Any
    min_size: Any


class ReplayPrioritize(Body, frozen=True):
    """The arguments of `Replay.prioritize`."""

    ids: Any
    priorities: Any


class JobsSubmit(Body, frozen=True):
    task: Nest
    attempts: Any
    """How many times the task may be run in all."""
    timeout: Any
    """The seconds that one attempt may take, or None."""


class JobsFinish(Body, frozen=True):
    lease: int
    """The id of the `jobs.lease` that gave the task."""
    result: Nest
    failure: str | None
    """The text of the handler's error, if it raised."""


# Replies


class VersionedWeights(Body, frozen=True):
    """The reply to `model.weights`."""

    weights: dict[str, Any]
    """Arrays, by name."""
    version: int


class LeasedTask(Body, frozen=True):
    """The reply to `jobs.lease`, unless no task waits."""

    task: Nest
    timeout: Any
    """The timeout that the task was submitted with."""
