"""Turning nests of arrays into nests of tensors."""

from typing import Any

import numpy as np
import torch

from asyncrl.errors import ConfigError
from asyncrl.nests.nest import Nest, map_leaves


def to_torch(nest: Nest, device: str | torch.device | None = None) -> Nest:
    """Turn a nest's NumPy arrays and scalars into tensors, sharing memory where torch can.

    Dtypes are kept, so `uint8` frames reach the device as `uint8`. Other leaves stay as they are.
    """
    target = pick_device(device) if isinstance(device, str) else device

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "biufc":
            array = np.asarray(leaf)
            flags = array.flags
            if not (flags.writeable and flags.c_contiguous and array.dtype.isnative):
                array = np.array(array, array.dtype.newbyteorder("="), order="C")
            elif min(array.strides, default=0) < 0:  # An axis of one item counts as contiguous.
                array = array.copy()
            leaf = torch.from_numpy(array)
        return leaf.to(target) if target is not None and isinstance(leaf, torch.Tensor) else leaf

    return map_leaves(convert, nest)


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """Return the named device, which must exist. "auto" is CUDA where there is one."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ConfigError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N") from None
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ConfigError(f"no device {str(name)!r}: torch sees {count} CUDA devices; use auto")
    return device
