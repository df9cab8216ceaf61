"""Capturing CUDA graphs, so that neither a capture nor its failure harms the rest of the process.

- A capture that fails halfway leaves torch's allocator in a bad state. The usual cause is a wait
  for the card, so a dry run looks for those first.
- Up to torch 2.11, a capture takes the default random generator over, in all threads, and a failed
  one never gives it back. So each graph draws from a generator of its own.
- Destroying a graph frees the cuBLAS workspace of the stream that it was captured on, which the
  other graphs of that stream still write to. So a `Capturer` has a stream to itself, and its
  graphs all go together.
"""

import contextlib
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from asyncrl.models.torch.gate import Declined, TryLater
from asyncrl.nests.nest import Nest

_STREAMS = 32  # of each priority, which torch hands out in turn
_HIGH_PRIORITY = -1  # No key computes on these streams.

_stream_of: "weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, torch.cuda.Stream]" = (
    weakref.WeakKeyDictionary()
)
_failed: list[torch.cuda.CUDAGraph] = []
"""Failed graphs. torch's pinned allocator still points at them, so they must never be freed."""


class Capturer:
    """Captures the graphs of one version of a model. Use it inside `GATE.alone()`.

    They share their memory, so one graph's outputs last only until another is replayed.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._pool: Any = None

    def __call__(
        self, run: Callable[[], Nest], generator: torch.Generator
    ) -> tuple[Callable[[], None], Nest]:
        """Capture `run`.

        Returns a function that replays it, and the outputs that a replay fills.
        """
        current = torch.cuda.current_stream(self._device)
        stream = _stream_of[self._graphs[0]] if self._graphs else self._start()
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                run()  # The first run on a stream sets up libraries, and may compile.
                if _waits_for_the_card(run):
                    raise Declined(
                        "it waits for the GPU, as .item(), a branch on a tensor, a tensor made on "
                        "the host and torch.distributions without validate_args=False all do"
                    )
                return self._capture(run, generator, stream)
        finally:
            current.wait_stream(stream)

    def _start(self) -> torch.cuda.Stream:
        taken = set(_stream_of.values())
        for _ in range(_STREAMS):
            if (stream := torch.cuda.Stream(self._device, _HIGH_PRIORITY)) not in taken:
                torch.cuda.empty_cache()  # Nothing else frees the memory of earlier graphs.
                self._pool = torch.cuda.graph_pool_handle()
                return stream
        raise TryLater(f"{_STREAMS} versions of models have graphs already")

    def _capture(
        self, run: Callable[[], Nest], generator: torch.Generator, stream: torch.cuda.Stream
    ) -> tuple[Callable[[], None], Nest]:
        # Not `torch.cuda.graph`, which waits for the whole card while other keys are using it.
        graph = torch.cuda.CUDAGraph()
        with _no_collection():
            with _as_default(generator, self._device):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                outputs = run()
            finally:
                self._end(graph)
                self._graphs.append(graph)
                _stream_of[graph] = stream
        return graph.replay, outputs

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _failed.append(graph)
            # Without this step torch would never give memory back. Newer versions have taken it.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            self._pool = torch.cuda.graph_pool_handle()
            raise


@contextlib.contextmanager
def _as_default(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """Make a capture that begins inside use `generator`, in place of the default generator."""
    default = torch.cuda.default_generators[device.index]
    own = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    try:
        yield
    finally:
        default.graphsafe_set_state(own)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector.

    It may destroy an old graph, which CUDA forbids during a capture.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _waits_for_the_card(run: Callable[[], Nest]) -> bool:
    """Whether `run` waits for the card. The check is global, so it is set to warn, not to raise."""
    waiters: set[int] = set()
    show = warnings.showwarning
    mode = torch.cuda.get_sync_debug_mode()

    def note(message: Warning | str, *details: Any, **more: Any) -> None:
        if "synchronizing CUDA operation" in str(message):
            waiters.add(threading.get_ident())
        else:
            show(message, *details, **more)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return threading.get_ident() in waiters
