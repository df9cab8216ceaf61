"""A key's streams on a CUDA device, and the copies to and from it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from asyncrl.errors import DeviceError
from asyncrl.nests.nest import Nest, map_leaves

_WARM_UPS = 3


class Streams(threading.local):
    """A stream for each thread of a key, so that one batch is copied while another computes.

    On the default stream, a slow key's kernels would also queue in front of the others'.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Whatever was queued inside has finished when the context ends."""
        try:
            with torch.cuda.stream(self._stream):
                yield
            self._stream.synchronize()
        except RuntimeError as error:
            try:
                self._stream.synchronize()
            except RuntimeError:  # A failed device-side assertion poisons every later CUDA call.
                raise DeviceError(f"{self._device} is broken: {error}") from error
            raise

    def upload(self, nest: Nest) -> Nest:
        """Through pinned buffers, which torch's allocator keeps and hands out again."""
        return _map_tensors(lambda t: t.pin_memory().to(self._device, non_blocking=True), nest)

    def download(self, nest: Nest) -> Nest:
        """Into pinned buffers, which are filled by the time that `entered` ends."""
        return _map_tensors(lambda tensor: tensor.to("cpu", non_blocking=True), nest)


def capture(run: Callable[[], Nest]) -> tuple[Callable[[], None], Nest]:
    """Record `run` on the current stream. Returns what replays it, and the outputs it fills."""
    for _ in range(_WARM_UPS):
        run()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    stream.synchronize()
    # Not `torch.cuda.graph`, which waits for the whole device while other keys are using it.
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        outputs = run()
    finally:
        graph.capture_end()
    return graph.replay, outputs


def _map_tensors(function: Callable[[torch.Tensor], Any], nest: Nest) -> Nest:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, nest)
