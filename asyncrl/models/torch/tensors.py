"""Turning nests of arrays into nests of tensors, and holding a `History` in tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from asyncrl.models.history import Arrays
from asyncrl.models.torch.devices import pick_device
from asyncrl.nests.nest import Array, Nest, leaves, map_leaves

_USUAL_DTYPES = frozenset(map(np.dtype, ("float32", "float64", "int64", "uint8", "bool")))


def to_torch(nest: Nest, device: str | torch.device | None = None) -> Nest:
    """Turn a nest's NumPy arrays and scalars into tensors, sharing memory where torch can.

    Dtypes are kept, so `uint8` frames reach the device as `uint8`. Only "mps", which has no
    `float64`, gets `float32` for it. Named tuples keep their names, and other leaves stay.
    """
    tensors = as_tensors(nest)
    if device is None:
        return tensors
    target = pick_device(device) if isinstance(device, str) else device
    return map_tensors(lambda tensor: _moved(tensor, target), tensors)


def as_tensors(nest: Nest) -> Nest:
    """`to_torch` without a device. Most arguments of a batch are one ordinary array."""
    if type(nest) is np.ndarray and nest.dtype in _USUAL_DTYPES and nest.flags.carray:
        try:
            return torch.from_numpy(nest)
        except ValueError:  # An axis of one item counts as contiguous, even if it is reversed.
            pass
    return map_leaves(_as_tensor, nest)


def map_tensors(function: Callable[[torch.Tensor], Any], nest: Nest) -> Nest:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, nest)


def copy_of(nest: Nest) -> Nest:
    return map_tensors(torch.clone, nest)


def tensors_of(nest: Nest) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, torch.Tensor)]


def signature(nest: Nest, first_axis: int = 0) -> str:
    """Text that differs if the nests' containers, dtypes, shapes or other leaves do."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.shape[first_axis:], leaf.dtype
        return leaf.tolist() if isinstance(leaf, np.ndarray) else leaf

    return repr(map_leaves(describe, nest))


class TensorArrays(Arrays):
    def __init__(self, device: torch.device, has_blocks: bool) -> None:
        self.has_blocks = has_blocks
        self._device = device

    def memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.get_device_properties(self._device).total_memory
        return super().memory()

    def dtype(self, name: str) -> torch.dtype:
        return (
            torch.float32
            if (name, self._device.type) == ("float64", "mps")
            else getattr(torch, name)
        )

    def empty(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype(dtype), device=self._device)

    def from_host(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)

    def gather(self, pool: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        return pool.index_select(0, slots.flatten()).view(*slots.shape, *pool.shape[1:])

    def block(self, pasts: torch.Tensor, width: int) -> torch.Tensor:
        """Attention reads one head at a time, so each head's steps lie together in memory."""
        rows, steps, *shape = pasts.shape
        heads = shape[:-1]
        with torch.inference_mode(False):  # Only ordinary tensors count their changes.
            block = pasts.new_empty((rows, *heads, width, *shape[len(heads) :]))
            block = block.movedim(1 + len(heads), 1)
        block[:, :steps] = pasts
        return block

    def changes(self, array: torch.Tensor) -> int:
        return array._version

    def as_array(self, value: Any) -> torch.Tensor:
        return torch.as_tensor(value)

    def cast(self, array: torch.Tensor, dtype: str) -> torch.Tensor:
        return array.to(self._device, self.dtype(dtype))


def _as_tensor(leaf: Any) -> Any:
    if not (isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biufc"):
        return leaf
    array = np.asarray(leaf)
    flags = array.flags
    if not (flags.writeable and flags.c_contiguous and array.dtype.isnative):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    elif array.ndim and min(array.strides) < 0:  # An axis of one item counts as contiguous.
        array = array.copy()
    return torch.from_numpy(array)


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.dtype is torch.float64 and torch.device(device).type == "mps":
        tensor = tensor.float()
    return tensor.to(device)
