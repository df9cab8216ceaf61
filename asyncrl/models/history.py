"""`History`: what a key keeps of each step, and the kind of array that it keeps it in."""

import math
import numbers
from typing import Any, NamedTuple

import msgspec
import numpy as np

from asyncrl.container import usable_memory
from asyncrl.errors import ConfigError, RequestError
from asyncrl.nests.nest import Array, Nest, leaves, map_leaves, plain

_SHARE_OF_MEMORY = 1 / 8
_TICKET_BYTES = 128  # What the server notes beside an entry. It matters for tiny ones.


class EntryLeaf(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    dtype: str
    """Its name, since NumPy has no bfloat16."""

    def __repr__(self) -> str:
        return f"{self.dtype} {self.shape}"

    def check(self, array: Any, rows: int) -> None:
        """Raise `ValueError` unless it holds such leaves. Only floats may be rounded to fit."""
        if (shape := tuple(array.shape)) != (rows, *self.shape):
            raise ValueError(f"it has shape {shape} in place of {(rows, *self.shape)}")
        name = str(array.dtype).removeprefix("torch.")
        own = _numpy_dtype(self.dtype)
        if not np.can_cast(_numpy_dtype(name), own, "same_kind" if own.kind in "fc" else "safe"):
            raise ValueError(f"it has {name}, which {self.dtype} cannot hold")


class History:
    """For `Server.bind`: the key keeps the pasts of its callers.

    `entry` is an example of what one step leaves, as a nest of arrays or tensors without a row
    axis. The model sees the last `window` entries of each past. All entries together take at most
    `max_bytes`, which by default is an eighth of the memory of the model's device.
    """

    def __init__(self, entry: Nest, window: int, max_bytes: int | None = None) -> None:
        self.window = _positive_integer("window", window)
        self.max_bytes = None if max_bytes is None else _positive_integer("max_bytes", max_bytes)
        self.layout = map_leaves(_leaf_like, entry)
        """The example, with an `EntryLeaf` for each array."""
        self.leaves: list[EntryLeaf] = [leaf for leaf in leaves(self.layout) if leaf is not None]
        if not any(math.prod(leaf.shape) for leaf in self.leaves):
            raise ConfigError(f"a History's entry needs an array with values, not {entry!r:.80}")

    def __repr__(self) -> str:
        return f"History({self.layout}, window={self.window}, max_bytes={self.max_bytes})"


class Arrays:
    """How a model holds entries. This is for NumPy, and `TensorArrays` is for torch."""

    has_blocks = False
    """Whether it has `block` and `changes`. NumPy would not show a model's writes to a block."""

    def memory(self) -> int:
        """The bytes that the device has."""
        return usable_memory()

    def dtype(self, name: str) -> Any:
        return _numpy_dtype(name)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return np.empty(shape, self.dtype(dtype))

    def from_host(self, array: Array) -> Any:
        return array

    def gather(self, pool: Any, slots: Any) -> Any:
        """A new array of the pool's items, whose first axes are those of `slots`."""
        return pool.take(slots, 0)

    def block(self, pasts: Any, width: int) -> Any:
        """A copy of (rows, steps, ...), with room for `width` steps."""
        raise NotImplementedError

    def changes(self, array: Any) -> int:
        """A number that grows whenever the array, or a view of it, is written to."""
        raise NotImplementedError

    def as_array(self, value: Any) -> Any:
        return np.asarray(plain(value))

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(self.dtype(dtype), copy=False)


class Room(NamedTuple):
    entry_bytes: int
    max_bytes: int

    @classmethod
    def of(cls, history: History, arrays: Arrays) -> "Room":
        entry_bytes = sum(
            math.prod(leaf.shape) * arrays.dtype(leaf.dtype).itemsize for leaf in history.leaves
        )
        fitting = int(arrays.memory() * _SHARE_OF_MEMORY) // (entry_bytes + _TICKET_BYTES)
        max_bytes = history.max_bytes or fitting * entry_bytes
        if max_bytes < entry_bytes:
            raise ConfigError(
                f"a History's max_bytes ({max_bytes:,}) holds no entry of {entry_bytes:,} bytes"
            )
        return cls(entry_bytes, max_bytes)


def _numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype("float32" if name == "bfloat16" else name)


def _leaf_like(example: Any) -> EntryLeaf:
    try:
        array = np.asarray(plain(example))
    except RequestError:
        array = np.empty(0, object)
    if array.dtype.kind not in "biufc":
        raise ConfigError(f"a History's entry is a nest of numeric arrays, and has {example!r:.80}")
    is_bfloat16 = str(getattr(example, "dtype", "")) == "torch.bfloat16"
    return EntryLeaf(array.shape, "bfloat16" if is_bfloat16 else array.dtype.name)


def _positive_integer(name: str, value: Any) -> int:
    is_whole = isinstance(value, numbers.Real) and 1 <= float(value) < math.inf and not value % 1
    if isinstance(value, bool) or not is_whole:
        raise ConfigError(f"a History's {name} must be a positive integer, not {value!r:.80}")
    return int(value)
