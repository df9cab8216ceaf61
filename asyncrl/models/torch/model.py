"""A torch module as a `Model`.

`run` turns a batch into tensors, and `Streams` carries them to a CUDA device and back. The batch
then takes the quickest path that was asked for and that works: a captured graph, then compiled
code, then the plain (eager) module. A path that cannot take it raises `Declined`, and the cause is
counted in `passes`, for the log.
"""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch

from asyncrl.errors import ConfigError
from asyncrl.models.entries import BatchEntries
from asyncrl.models.model import Pass, Weights
from asyncrl.models.torch import devices
from asyncrl.models.torch.attributes import AsBound
from asyncrl.models.torch.capture import Capturer
from asyncrl.models.torch.compiling import Compiler
from asyncrl.models.torch.copying import copy_module
from asyncrl.models.torch.derived import Derived
from asyncrl.models.torch.gate import GATE, Declined
from asyncrl.models.torch.graphs import Graphs
from asyncrl.models.torch.seeding import Seeded, Seeds
from asyncrl.models.torch.state import load_weights, weights_of
from asyncrl.models.torch.streams import Streams
from asyncrl.models.torch.tensors import TensorArrays, as_tensors, map_tensors, to_torch
from asyncrl.nests.nest import Nest

_PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16, "auto": None}
_pass = functools.lru_cache(maxsize=1024)(Pass)  # Making one shows in the benchmarks.
_inference_mode = torch._C._InferenceMode  # So does the Python of `torch.inference_mode`.

_FROZEN = (
    "the module has no weights, so a publish would change nothing; if it comes from "
    "torch.jit.freeze, bind and publish the module as it was before"
)


class TorchModel:
    """Serves its own copy of `module`, in eval mode and without gradients.

    `methods` names what clients may call besides `forward`. A lower `precision` runs under
    autocast, and the weights keep their dtype; "auto" is bfloat16 on CUDA cards that have it. With
    a `seed`, the module samples from a generator of its own instead of torch's global one. `graphs`
    replays CUDA graphs where they give the same answers, and `compile` uses `torch.compile`.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        *,
        device: str | torch.device = "auto",
        precision: str = "float32",
        methods: Iterable[str] = (),
        seed: int | None = None,
        graphs: bool = False,
        compile: bool = False,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise ConfigError(f"TorchModel takes a torch.nn.Module, not a {type(module).__name__}")
        if precision not in _PRECISIONS:
            raise ConfigError(f"unknown precision {precision!r}; use {', '.join(_PRECISIONS)}")
        self.methods = (methods,) if isinstance(methods, str) else tuple(methods)
        for name in self.methods:
            if not callable(getattr(module, name, None)):
                raise ConfigError(f"{type(module).__name__} has no method {name!r}")
        if any(map(torch.nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
            raise ConfigError(
                f"{type(module).__name__} is lazy, and has no weights yet; "
                "call it once on an example batch, and then bind it"
            )
        self.device = devices.pick_device(device)
        self._device_name = str(self.device)
        self._autocast = _PRECISIONS[precision]
        if precision == "auto" and devices.has_bfloat16(self.device):
            self._autocast = torch.bfloat16
        places = [] if seed is None else {self.device, torch.device("cpu")}
        self._generators = [torch.Generator(place).manual_seed(seed or 0) for place in places]
        self._streams = Streams(self.device) if devices.is_cuda(self.device) else None
        self._compiler = Compiler(self._generators) if compile else None
        self._wants_graphs = graphs
        self._is_plain = not (graphs or compile or self._autocast or seed is not None)
        self._graph_seeds = Seeds(seed)
        self._uncapturable: dict[str, str] = {}

        # What the server reads; see `Traits`.
        self.overlap = 2 if self._streams and seed is None else 1
        self.computes_only = True
        self.allocate = self._streams.pinned if self._streams else np.empty
        self.passes: Counter[Pass] = Counter()
        # A card gathers quickly, and compiled code is for one layout in memory.
        has_blocks = self.device.type == "cpu" and not compile
        self.entry_arrays = TensorArrays(self.device, has_blocks)
        self.read_only = _FROZEN if _is_frozen(module) else ""

        self._copy_module(module)
        self._as_bound = AsBound(self._module, self.methods)
        self._derived = Derived(module, self._as_bound)

    @property
    def module(self) -> torch.nn.Module:
        """The model's own copy of the module."""
        return self._module

    def run(self, method: str, args: tuple[Nest, ...], kwargs: dict[str, Nest]) -> Nest:
        # Until it asks, a new thread multiplies matrices on every core, whatever the process set.
        torch.get_num_threads()
        with _inference_mode(True):
            call = tuple(map(as_tensors, args)), as_tensors(kwargs) if kwargs else kwargs
            if self._streams:
                return self._streams.run(lambda on_card: self._compute(method, on_card), call)
            if self._device_name == "cpu":
                return self._compute(method, call)
            return map_tensors(torch.Tensor.cpu, self._compute(method, to_torch(call, self.device)))

    def weights(self) -> Weights:
        return weights_of(self._module)

    def load(self, weights: Weights) -> None:
        with devices.made_current(self.device):
            if self._as_bound.restore(self._module):
                self._start_graphs_afresh()  # They would read the tensors that were dropped.
            load_weights(self._module, weights)
            self._derived.check(self._module)
            if self._streams:
                self._streams.wait_for_weights()

    def clone(self) -> Self:
        """Clones share the generator, so that a new version does not repeat the old one's draws."""
        clone = copy.copy(self)
        clone._copy_module(self._module)
        return clone

    def abandon(self) -> None:
        """Stop using graphs after a batch has hung.

        That batch may yet wake, and use their buffers.
        """
        if self._streams:
            for method in ("forward", *self.methods):
                self._uncapturable[method] = "a batch has hung, and may still be using its graphs"
            self._streams.start_afresh()

    def _copy_module(self, module: torch.nn.Module) -> None:
        """Take a copy of the module, with graphs of its own."""
        with devices.made_current(self.device):
            # `to` also lays a copied LSTM's weights out in one block again, as cuDNN wants them.
            self._module = copy_module(module, self.methods).to(self.device).eval()
            for parameter in self._module.parameters():  # A scripted module has no such method.
                parameter.requires_grad_(False)
            if self._streams:
                self._streams.wait_for_weights()
        self._seen: set[str] = set()
        """The signatures that this copy has run compiled."""
        self._start_graphs_afresh()

    def _start_graphs_afresh(self) -> None:
        self._graphs = None
        if self._wants_graphs and self.device.type == "cuda":
            self._graphs = Graphs(Capturer(self.device), self._graph_seeds, self._uncapturable)

    def _compute(self, method: str, call: Nest, is_eager: bool = False) -> Nest:
        args, kwargs = call
        if kwargs and type(entries := kwargs.get("past")) is BatchEntries:
            _, mask = past = entries.read()
            # Each length of past would be compiled or captured anew, so only the full window is.
            is_short = mask.shape[1] < entries.entries.history.window
            return entries.keep(self._compute(method, (args, kwargs | {"past": past}), is_short))
        if self._is_plain:
            output = GATE.shared(self._eager, method, call)
            path = "eager"
            cause = ""
        else:
            output, path, cause = GATE.shared(self._in_modes, method, call, is_eager)
        self.passes[_pass(method, self._device_name, path, cause)] += 1
        return output

    def _in_modes(self, method: str, call: Nest, is_eager: bool) -> tuple[Nest, str, str]:
        """Run inside autocast and the seeded generators, where the model has them.

        Modes belong to a thread, so each batch enters them.
        """
        with contextlib.ExitStack() as modes:
            if self._autocast is not None:
                # A graph cannot keep the casts that autocast caches, and frees at its end.
                autocast = torch.autocast(self.device.type, self._autocast, cache_enabled=False)
                modes.enter_context(autocast)
            if self._generators:
                modes.enter_context(Seeded(*self._generators))
            if is_eager:
                return self._eager(method, call), "eager", ""
            if self._wants_graphs:
                return self._captured(method, call)
            return self._compiled(method, call)

    def _captured(self, method: str, call: Nest) -> tuple[Nest, str, str]:
        """Returns the output, the path taken, and the cause if that is not the wanted path."""
        try:
            if self._graphs is None:
                raise Declined("graphs need a CUDA device")
            output = self._graphs.run(
                method,
                lambda call: self._eager(method, call),
                lambda call: self._compiled(method, call)[0],
                call,
            )
        except Declined as declined:
            no_graph = str(declined)
        else:
            if self._compiler is None:
                return output, "captured", ""
            cause = self._compiler.refused.get(method, "")
            return output, "captured" if cause else "compiled and captured", cause
        output, path, cause = self._compiled(method, call)
        return output, path, f"{no_graph}; {cause}" if cause else no_graph

    def _compiled(self, method: str, call: Nest) -> tuple[Nest, str, str]:
        cause = ""
        if self._compiler:
            try:
                output = self._compiler.run(method, self._function(method), call, self._seen)
                return output, "compiled", ""
            except Declined as declined:
                cause = str(declined)
        return self._eager(method, call), "eager", cause

    def _eager(self, method: str, call: Nest) -> Nest:
        args, kwargs = call
        return self._function(method)(*args, **kwargs)

    def _function(self, method: str) -> Any:
        return self._module if method == "forward" else getattr(self._module, method)


def _is_frozen(module: torch.nn.Module) -> bool:
    is_scripted = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
    return is_scripted and not module.state_dict()
