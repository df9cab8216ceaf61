"""A torch module as a `Model`."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from asyncrl.adapters.tensors import pick_device, to_torch
from asyncrl.core.model import Weights, misfits
from asyncrl.protocol.errors import ConfigError, DeviceError, RequestError
from asyncrl.protocol.nests import Nest, map_leaves

_PRECISIONS = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16, "auto": None}


class TorchModel:
    """Serves its own copy of `module`, in eval mode and without gradients.

    `methods` names what clients may call besides `forward`. A lower `precision` runs under
    autocast, and the weights keep their dtype; "auto" is bfloat16 on CUDA alone. With a `seed`,
    the module samples from a generator of its own instead of torch's global one.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        *,
        device: str | torch.device = "auto",
        precision: str = "float32",
        methods: Iterable[str] = (),
        seed: int | None = None,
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
        self._module = copy.deepcopy(module).to(self.device).eval().requires_grad_(False)
        self._autocast = _PRECISIONS[precision]
        if precision == "auto" and self.device.type == "cuda":
            self._autocast = torch.bfloat16
        self._generator = None if seed is None else torch.Generator(self.device).manual_seed(seed)
        self._stream = None
        if self.device.type == "cuda":
            # On the default stream, a slow key's kernels would queue in front of the others'.
            self._stream = torch.cuda.Stream(self.device)
            torch.cuda.current_stream(self.device).synchronize()

    def run(self, method: str, args: tuple[Nest, ...], kwargs: dict[str, Nest]) -> Nest:
        function = self._module if method == "forward" else getattr(self._module, method)
        # Until it asks, a new thread multiplies matrices on every core, whatever the process set.
        torch.get_num_threads()
        # Each of these modes belongs to the thread that enters it, so each batch enters them.
        with torch.inference_mode(), contextlib.ExitStack() as modes:
            if self._stream is not None:
                modes.enter_context(self._on_stream(self._stream))
            if self._autocast is not None:
                modes.enter_context(torch.autocast(self.device.type, self._autocast))
            args, kwargs = to_torch((args, kwargs), self.device)
            if self._generator is not None:
                modes.enter_context(_Seeded(self._generator))
            output = function(*args, **kwargs)
            return output if self._stream is None else map_leaves(_to_host, output)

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
        if self._stream is not None:
            torch.cuda.current_stream(self.device).synchronize()

    def clone(self) -> Self:
        """Clones share the generator, so that a new version does not repeat the old one's draws."""
        twin = copy.copy(self)
        twin._module = copy.deepcopy(self._module)
        return twin

    @contextlib.contextmanager
    def _on_stream(self, stream: torch.cuda.Stream) -> Iterator[None]:
        try:
            with torch.cuda.stream(stream):
                yield
        except RuntimeError as error:
            try:
                stream.synchronize()
            except RuntimeError:  # A failed device-side assertion poisons every later CUDA call.
                raise DeviceError(f"{self.device} is broken: {error}") from error
            raise


def _to_host(leaf: Any) -> Any:
    return leaf.cpu() if isinstance(leaf, torch.Tensor) else leaf


_TAKE_A_GENERATOR = frozenset(
    "bernoulli bernoulli_ binomial cauchy_ exponential_ geometric_ log_normal_ multinomial normal "  # noqa: SIM905
    "normal_ poisson rand randint randn randperm random_ uniform_ _sample_dirichlet "
    "_standard_gamma".split()
)
_FILLED_BY = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}


class _Seeded(TorchFunctionMode):
    """Hands one generator to torch's sampling functions, in this thread alone."""

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        if name in _TAKE_A_GENERATOR:
            return func(*args, **kwargs | {"generator": self._generator})
        if name in _FILLED_BY:
            bounds = [kwargs.pop(bound) for bound in ("low", "high") if bound in kwargs]
            fill = getattr(torch.empty_like(args[0], **kwargs), _FILLED_BY[name])
            return fill(*args[1:], *bounds, generator=self._generator)
        return func(*args, **kwargs)
