"""A torch module as a `Model`."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np
import torch

from asyncrl.errors import ConfigError, RequestError
from asyncrl.models.model import Weights, misfits
from asyncrl.models.torch.cuda import Streams, capture
from asyncrl.models.torch.graphs import Graphs
from asyncrl.models.torch.seeding import Seeded
from asyncrl.models.torch.tensors import pick_device, to_torch
from asyncrl.nests.nest import Nest

_PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16, "auto": None}


class TorchModel:
    """Serves its own copy of `module`, in eval mode and without gradients.

    `methods` names what clients may call besides `forward`. A lower `precision` runs under
    autocast, and the weights keep their dtype; "auto" is bfloat16 on CUDA alone. With a `seed`,
    the module samples from a generator of its own instead of torch's global one. `graphs`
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
        self.device = pick_device(device)
        self._autocast = _PRECISIONS[precision]
        if precision == "auto" and self.device.type == "cuda":
            self._autocast = torch.bfloat16
        self._generator = None if seed is None else torch.Generator(self.device).manual_seed(seed)
        self._streams = Streams(self.device) if self.device.type == "cuda" else None
        self._use_graphs = graphs and self._streams is not None and seed is None
        self._compile = compile
        shares_state = graphs or compile or seed is not None
        self.overlap = 2 if self._streams and not shares_state else 1
        """How many batches may be in `run` at once."""
        self.computes_only = True
        """`run` waits for nothing, so the server may queue a batch behind the one that runs."""
        self._adopt(copy.deepcopy(module).to(self.device).eval().requires_grad_(False))

    def run(self, method: str, args: tuple[Nest, ...], kwargs: dict[str, Nest]) -> Nest:
        # Until it asks, a new thread multiplies matrices on every core, whatever the process set.
        torch.get_num_threads()
        with torch.inference_mode():
            call = to_torch(
                (args, kwargs), None if self.device.type in ("cpu", "cuda") else self.device
            )
            if self._streams is None:
                return self._compute(method, *call)
            with self._streams.entered():
                return self._streams.download(self._compute(method, *self._streams.upload(call)))

    def weights(self) -> dict[str, torch.Tensor]:
        state = self._module.state_dict()
        return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}

    def load(self, weights: Weights) -> None:
        own = self.weights()
        if problem := misfits(own, weights):
            raise RequestError(problem)
        offered = to_torch(dict(weights))
        for name, tensor in offered.items():
            if not torch.can_cast(tensor.dtype, own[name].dtype):
                raise RequestError(
                    f"{name} is {np.asarray(weights[name]).dtype}, not {own[name].dtype}"
                )
        with torch.inference_mode():
            self._module.load_state_dict(offered, strict=False)
        if self._streams:
            torch.cuda.current_stream(self.device).synchronize()

    def clone(self) -> Self:
        """Clones share the generator, so that a new version does not repeat the old one's draws."""
        twin = copy.copy(self)
        twin._adopt(copy.deepcopy(self._module))
        return twin

    def _adopt(self, module: torch.nn.Module) -> None:
        self._module = module
        self._graphs = Graphs(capture) if self._use_graphs else None
        self._functions: dict[str, Callable[..., Nest]] = {}
        if self._streams:
            torch.cuda.current_stream(self.device).synchronize()

    def _compute(self, method: str, args: Any, kwargs: Any) -> Nest:
        if method not in self._functions:
            function = self._module if method == "forward" else getattr(self._module, method)
            self._functions[method] = torch.compile(function) if self._compile else function
        function = self._functions[method]
        if self._autocast is None and self._generator is None and self._graphs is None:
            return function(*args, **kwargs)
        # Each of these modes belongs to the thread that enters it, so each batch enters them.
        with contextlib.ExitStack() as modes:
            if self._autocast is not None:
                # A graph cannot keep the casts that autocast caches, and frees at its end.
                cache = self._graphs is None
                modes.enter_context(torch.autocast(self.device.type, self._autocast, True, cache))
            if self._generator is not None:
                modes.enter_context(Seeded(self._generator))
            if self._graphs:
                return self._graphs.run(method, function, args, kwargs)
            return function(*args, **kwargs)
