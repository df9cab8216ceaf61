"""Giving one model a random generator of its own."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_TAKE_A_GENERATOR = frozenset(
    "bernoulli bernoulli_ binomial cauchy_ exponential_ geometric_ log_normal_ multinomial normal "  # noqa: SIM905
    "normal_ poisson rand randint randn randperm random_ uniform_ _sample_dirichlet "
    "_standard_gamma".split()
)
_FILLED_BY = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}
_COMPILED_SEEDS = "randint.low_out"
"""Compiled code samples in its own kernels, from seeds that it draws with this."""
_models = itertools.count()


class Seeded(TorchFunctionMode):
    """Hands torch's sampling functions the generator for their device, in this thread alone."""

    def __init__(self, *generators: torch.Generator) -> None:
        self._generators = {generator.device.type: generator for generator in generators}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        samples = name in _TAKE_A_GENERATOR or name in _FILLED_BY or name == _COMPILED_SEEDS
        if not samples or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        generator = self._generators.get(_device_type(args, kwargs))
        if generator is None:
            return func(*args, **kwargs)
        if name == _COMPILED_SEEDS:
            return kwargs["out"].random_(args[0], args[1], generator=generator)
        if name in _FILLED_BY:
            bounds = [kwargs.pop(bound) for bound in ("low", "high") if bound in kwargs]
            fill = getattr(torch.empty_like(args[0], **kwargs), _FILLED_BY[name])
            return fill(*args[1:], *bounds, generator=generator)
        return func(*args, **kwargs | {"generator": generator})


def _device_type(args: Any, kwargs: dict[str, Any]) -> str:
    """Where a sampling function puts its result."""
    if kwargs.get("device") is not None:
        return torch.device(kwargs["device"]).type
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            return value.device.type
    return "cpu"


class Seeds(Iterator[int]):
    """A stream of seeds.

    Without `seed` it follows `torch.manual_seed`, but leaves that generator be.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._model = next(_models)
        self._rng: random.Random | None = None

    def __next__(self) -> int:
        # Torch's seed is read at the first draw, since a replica gets its own after `setup`.
        if self._rng is None:
            unseeded = f"{torch.initial_seed()} {self._model}"
            self._rng = random.Random(unseeded if self._seed is None else self._seed)
        return self._rng.getrandbits(63)
