"""Running a module's methods through `torch.compile`."""

import functools
import importlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from asyncrl.models.torch.devices import headline
from asyncrl.models.torch.gate import GATE, Declined
from asyncrl.models.torch.seeding import Seeded
from asyncrl.models.torch.tensors import copy_of, signature, tensors_of
from asyncrl.nests.nest import Nest

_MOST_SIGNATURES = 50_000  # Ragged rows would never stop adding them.


class Compiler:
    """Compiles a key's methods. All of its versions share one, and so share the compiled code.

    torch does not say in advance whether a call will trigger a compilation. A signature that it has
    seen will not, so the first call of each signature runs alone in the process.
    """

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        importlib.import_module("torch._dynamo")  # It takes seconds, so not in a batch.
        self._backend = (
            functools.partial(_seeded_inductor, generators) if generators else "inductor"
        )
        self._compiled: dict[str, Callable[..., Nest]] = {}
        self.refused: dict[str, str] = {}
        """The cause, for each method that does not compile."""

    def run(self, method: str, function: Callable[..., Nest], call: Nest, seen: set[str]) -> Nest:
        """`call` is `(args, kwargs)`. `seen` has the signatures that this version has run."""
        if method in self.refused:
            raise Declined(self.refused[method])
        if (name := method + signature(call)) in seen:
            return self._compiled[method](function, *_of_any_length(call))
        try:
            with GATE.alone():
                if method not in self._compiled:
                    self._compiled[method] = torch.compile(_new_caller(), backend=self._backend)
                # On a copy, since the method may write to its inputs and have to run again.
                output = self._compiled[method](function, *_of_any_length(copy_of(call)))
        except (Declined, torch.OutOfMemoryError):
            raise
        except Exception as error:
            _call(function, *copy_of(call))  # If this raises too, the call is at fault.
            self.refused[method] = f"it does not compile: {headline(error)}"
            raise Declined(self.refused[method]) from None
        if len(seen) >= _MOST_SIGNATURES:
            seen.clear()
        seen.add(name)
        return output


def _seeded_inductor(
    generators: Sequence[torch.Generator], graph: torch.fx.GraphModule, examples: list[Any]
) -> Callable[..., Any]:
    """Newer releases of torch leave the caller's modes before compiled code draws its seeds."""
    compiled = torch._dynamo.lookup_backend("inductor")(graph, examples)

    def run(*inputs: Any) -> Any:
        with Seeded(*generators):
            return compiled(*inputs)

    return run


def _of_any_length(call: Nest) -> Nest:
    """Mark the row axis as dynamic, so that the first batch size gets no code of its own."""
    for tensor in tensors_of(call):
        if tensor.ndim:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return call


def _new_caller() -> Callable[..., Nest]:
    """A new copy of `_call`, with a code object of its own.

    torch compiles each code object at most eight times, and then runs it eagerly. All of torch's
    own modules would otherwise share one.
    """
    return types.FunctionType(_call.__code__.replace(), globals())


def _call(function: Callable[..., Nest], args: Any, kwargs: Any) -> Nest:
    return function(*args, **kwargs)
