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
_models = itertools.count()


class Seeded(TorchFunctionMode):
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


def seeds_from(seed: int | None) -> Iterator[int]:
    """Without `seed` they follow from `torch.manual_seed`, but draw nothing from its generator."""
    rng = random.Random(f"{torch.initial_seed()} {next(_models)}" if seed is None else seed)
    return iter(lambda: rng.getrandbits(63), None)
