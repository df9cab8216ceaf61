"""Carrying a key's batches to a CUDA card and back.

A key has two threads and two streams. While one batch computes on the first stream, the other
thread copies the next one in on the second. Neither is the default stream, where a slow key's
kernels would queue in front of every other key's.
"""

import contextlib
import ctypes
import math
from collections.abc import Callable
from threading import Lock
from typing import Any

import numpy as np
import torch

from asyncrl.errors import DeviceError
from asyncrl.models.torch.devices import headline, made_current
from asyncrl.models.torch.tensors import map_tensors
from asyncrl.nests.nest import Array, Nest


class Streams:
    """A key's CUDA streams. All of its versions share them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.start_afresh()

    def start_afresh(self) -> None:
        """Take new streams and a new lock. A hung batch may still hold the old ones."""
        with made_current(self._device):
            copying = torch.cuda.Stream(self._device)
            computing = torch.cuda.Stream(self._device)
        # One attribute, so that a batch in another thread never gets some old and some new.
        self._streams_and_lock = copying, computing, Lock()

    def pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """An array that the card can read directly. torch keeps such memory, and reuses it."""
        size = math.prod(shape) * dtype.itemsize
        if not size or dtype.kind not in "biufc":
            return np.empty(shape, dtype)
        with made_current(self._device):
            memory = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        return np.ndarray(shape, dtype, memory.numpy())

    def run(self, compute: Callable[[Nest], Nest], on_host: Nest) -> Nest:
        """Copy the inputs in, compute, and return the outputs once they are on the host."""
        copying, computing, launching = self._streams_and_lock
        with made_current(self._device):
            # Both copies of the inputs must stay alive until the card has finished with them.
            on_card = None
            try:
                with torch.cuda.stream(copying):
                    on_card = map_tensors(self._upload, on_host)
                arrived = copying.record_event()
                # One at a time: a module may keep state, and a graph has one set of buffers.
                with launching, torch.cuda.stream(computing):
                    computing.wait_event(arrived)
                    outputs = map_tensors(_download, compute(on_card))
                    done = _marker(computing)
                done.synchronize()
            except Exception as error:
                self._wait_after(error, copying, computing)
                raise
        return outputs

    def wait_for_weights(self) -> None:
        """Wait for loaded weights.

        They are copied on this thread's stream, and not on the key's.
        """
        _marker(torch.cuda.current_stream(self._device)).synchronize()

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            tensor = tensor.pin_memory()  # No copy, if it came from `pinned`.
        return tensor.to(self._device, non_blocking=True)

    def _wait_after(self, error: Exception, *streams: torch.cuda.Stream) -> None:
        """Wait for the streams after an error, and raise `DeviceError` if it has broken CUDA.

        A failed assertion in a kernel breaks every later CUDA call of the process.
        """
        with contextlib.suppress(RuntimeError):
            for stream in streams:
                _marker(stream).synchronize()
            return
        # Freeing pinned memory now would abort the process. The error's traceback holds this
        # batch's, so the error must never be freed, not even at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(error))
        raise DeviceError(f"{self._device} is broken: {headline(error)}") from error


def _download(tensor: torch.Tensor) -> torch.Tensor:
    """Start a copy into pinned memory. It is complete once the stream gets that far."""
    return tensor.to("cpu", non_blocking=True)


def _marker(stream: torch.cuda.Stream) -> torch.cuda.Event:
    """An event whose wait sleeps. `Stream.synchronize` would spin a core."""
    event = torch.cuda.Event(blocking=True)
    event.record(stream)
    return event
