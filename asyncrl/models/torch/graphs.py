"""Which CUDA graph runs a batch, and whether a method may have graphs at all.

A graph has fixed shapes, so batches are padded to a few sizes. A wrong graph raises no error, so
each is checked when it is captured. Only the `Capture` needs a GPU.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from asyncrl.models.torch.devices import headline
from asyncrl.models.torch.gate import GATE, Declined, TryLater
from asyncrl.models.torch.seeding import Seeded
from asyncrl.models.torch.tensors import copy_of, map_tensors, signature, tensors_of
from asyncrl.nests.nest import Nest, leaves

Capture = Callable[[Callable[[], Nest], torch.Generator], tuple[Callable[[], None], Nest]]
Function = Callable[[Nest], Nest]
"""Takes `(args, kwargs)`."""

_SMALLEST = 8
_RETRY_SECONDS = 30.0
_MOST_GRAPHS = 64  # Each holds its inputs and outputs, and ragged rows would never stop adding.


def padded_size(rows: int) -> int:
    """The next of 8, 12, 16, 24, 32, 48, ..., so that at most a third of a batch is padding."""
    power = 1 << (max(rows, _SMALLEST) - 1).bit_length()
    between = power * 3 // 4
    return between if between > _SMALLEST and between >= rows else power


class _Graph(NamedTuple):
    inputs: list[torch.Tensor]
    replay: Callable[[], None]
    outputs: Nest


class Graphs:
    """The graphs of one version. They read its weights in place, so `load` needs no new capture.

    `seeds` gives a seed for each graph. `refused` has the cause for each method that cannot be
    captured. All versions of a key share both.
    """

    def __init__(self, capture: Capture, seeds: Iterator[int], refused: dict[str, str]) -> None:
        self._capture = capture
        self._seeds = seeds
        self._refused = refused
        self._graphs: dict[tuple[str, int, str], _Graph] = {}
        """The graphs, by method, padded size and signature."""
        self._put_off: dict[tuple[str, int, str], tuple[float, str]] = {}
        """For each graph that could not be made yet: when to try again, and the cause."""

    def run(self, method: str, eager: Function, quick: Function, call: Nest) -> Nest:
        """Replay the graph of `quick`, or raise `Declined`. The next replay overwrites the outputs.

        `eager` gives the same answers as `quick`, without compiling.
        """
        if method in self._refused:
            raise Declined(self._refused[method])
        tensors = tensors_of(call)
        lengths = {len(tensor) if tensor.ndim else 0 for tensor in tensors}
        if len(lengths) != 1 or not (rows := lengths.pop()):
            raise Declined("its inputs have no first axis of one length, to pad")
        key = method, padded_size(rows), signature(call, first_axis=1)
        if key not in self._graphs:
            if len(self._graphs.keys() | self._put_off.keys() - {key}) >= _MOST_GRAPHS:
                raise Declined(f"its shapes and options need over {_MOST_GRAPHS} graphs")
            retry_at, cause = self._put_off.get(key, (0.0, ""))
            if time.monotonic() < retry_at:
                raise Declined(cause)
            try:
                self._graphs[key] = self._new_graph(method, eager, quick, call, rows)
            except TryLater as later:
                self._put_off[key] = time.monotonic() + _RETRY_SECONDS, str(later)
                raise
        graph = self._graphs[key]
        # The padding keeps rows of earlier batches, which are valid inputs; zeros might not be.
        for static, tensor in zip(graph.inputs, tensors, strict=True):
            static[:rows].copy_(tensor)
        graph.replay()
        return map_tensors(lambda output: output[:rows], graph.outputs)

    def _new_graph(
        self, method: str, eager: Function, quick: Function, call: Nest, rows: int
    ) -> _Graph:
        generator = torch.Generator(tensors_of(call)[0].device).manual_seed(next(self._seeds))
        start = generator.get_state()
        with Seeded(generator):  # A bad call raises or hangs here, where it is in no one's way.
            answer = eager(copy_of(call))
        samples = not torch.equal(start, generator.get_state())
        padded = _padded(call, rows, padded_size(rows))

        def run() -> Nest:
            with Seeded(generator) if samples else contextlib.nullcontext():
                return quick(copy_of(padded))  # A method may write to its inputs.

        try:
            _check_row_axis(answer, rows)
            if not samples:
                _check_rows_are_apart(eager, call, answer, rows)
            with GATE.alone():
                graph = _Graph(tensors_of(padded), *self._capture(run, generator))
                _check_row_axis(graph.outputs, padded_size(rows))
                _check_replay(graph, run, generator)
            return graph
        except TryLater:
            raise
        except torch.OutOfMemoryError:
            raise TryLater("a graph did not fit in memory") from None
        except Exception as error:
            cause = error if isinstance(error, Declined) else f"capture failed: {headline(error)}"
            self._refused[method] = str(cause)
            raise Declined(str(cause)) from None


def _padded(call: Nest, rows: int, size: int) -> Nest:
    """New tensors of `size` rows, padded with copies of the first row."""
    return map_tensors(lambda x: torch.cat([x, x[:1].expand(size - rows, *x.shape[1:])]), call)


def _check_row_axis(output: Nest, rows: int) -> None:
    for leaf in leaves(output):
        if leaf is not None and not (isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (rows,)):
            raise Declined("its outputs are not all tensors with a row for each row of input")


def _check_rows_are_apart(eager: Function, call: Nest, answer: Nest, rows: int) -> None:
    """Check that padding changes no answer.

    Other sizes run other kernels, whose rounding may tip an argmax. So only floats count.
    """
    padded = eager(_padded(call, rows, padded_size(rows + 1)))
    for got, wanted in zip(tensors_of(padded), tensors_of(answer), strict=True):
        if wanted.is_floating_point() and not _is_close(got[:rows], wanted):
            raise Declined(
                "padding changes its answers, or it samples by dropout or gumbel_softmax"
            )


def _check_replay(graph: _Graph, run: Callable[[], Nest], generator: torch.Generator) -> None:
    """Check that a replay and the plain run agree, from the same state of the generator."""
    state = generator.get_state()
    wanted = run()
    generator.set_state(state)
    graph.replay()
    if not all(map(_is_close, tensors_of(graph.outputs), tensors_of(wanted))):
        raise Declined("a replay differs from the plain pass, as it does if Python keeps state")


def _is_close(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    if not (wanted.is_floating_point() and wanted.numel()):
        return torch.equal(got, wanted)
    rounded = torch.is_autocast_enabled(wanted.device.type) or wanted.element_size() < 4
    slack = 3e-2 if rounded else 3e-3
    typical = wanted.float().abs().nan_to_num(0, 0).median().item()
    return torch.allclose(got, wanted, slack, slack * max(1.0, typical), equal_nan=True)
