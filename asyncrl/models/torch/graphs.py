"""CUDA graphs over padded batch sizes. Nothing here needs a GPU but `capture` itself."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from asyncrl.log import log
from asyncrl.nests.nest import Nest, leaves, map_leaves

Capture = Callable[[Callable[[], Nest]], tuple[Callable[[], None], Nest]]

_SMALLEST = 8
_MOST_GRAPHS = 64  # each holds its own memory; ragged inputs would never stop making them


def padded_size(rows: int) -> int:
    """The next of 8, 12, 16, 24, 32, 48, ..., so that at most a third of a batch is padding."""
    power = 1 << (max(rows, _SMALLEST) - 1).bit_length()
    return power * 3 // 4 if _SMALLEST < power * 3 // 4 >= rows else power


class _Graph(NamedTuple):
    inputs: list[torch.Tensor]
    replay: Callable[[], None]
    outputs: Nest


class Graphs:
    """One module's graphs. They read its weights in place, so `load` needs no new capture."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._graphs: dict[Hashable, _Graph] = {}
        self._eager: set[Hashable] = set()

    def run(self, name: Hashable, function: Callable[..., Nest], args: Any, kwargs: Any) -> Nest:
        """The outputs are only good until the next call with this `name`."""
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        counts = {len(tensor) if tensor.ndim else 0 for tensor in tensors}
        if name in self._eager or len(counts) != 1 or not (rows := counts.pop()):
            return function(*args, **kwargs)
        key = name, padded_size(rows), repr(map_leaves(_describe, (args, kwargs)))
        if graph := self._graphs.get(key):
            return _replay(graph, tensors, rows)
        eager = function(*args, **kwargs)
        if len(self._graphs) < _MOST_GRAPHS:
            try:
                self._graphs[key] = self._checked(function, (args, kwargs), tensors, eager)
            except Exception as error:
                self._eager.add(name)
                cause = str(error).strip().partition("\n")[0]
                log.warning("a method runs without CUDA graphs", method=name, cause=cause)
        return eager

    def _checked(
        self, function: Callable[..., Nest], call: Any, tensors: list[torch.Tensor], eager: Nest
    ) -> _Graph:
        """Refuses a method that samples, mixes rows, or branches on its data in Python."""
        rows = len(tensors[0])
        first_row = torch.zeros(padded_size(rows), dtype=torch.long, device=tensors[0].device)
        args, kwargs = map_leaves(
            lambda x: x[first_row] if isinstance(x, torch.Tensor) else x, call
        )
        inputs = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        graph = _Graph(inputs, *self._capture(lambda: function(*args, **kwargs)))
        for got, wanted in zip(leaves(_replay(graph, tensors, rows)), leaves(eager), strict=True):
            slack = 2e-2 if torch.is_autocast_enabled(first_row.device.type) else 2e-3
            torch.testing.assert_close(got, wanted, rtol=slack, atol=slack)
        return graph


def _replay(graph: _Graph, tensors: list[torch.Tensor], rows: int) -> Nest:
    """The padding keeps rows of earlier batches, which are valid inputs; zeros might not be."""
    for static, tensor in zip(graph.inputs, tensors, strict=True):
        static[:rows].copy_(tensor)
    graph.replay()
    return map_leaves(lambda output: output[:rows], graph.outputs)


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape[1:], leaf.dtype
    return leaf.tolist() if hasattr(leaf, "tolist") else leaf
