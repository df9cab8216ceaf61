"""Values that a module has computed from its weights and kept, which a publish would leave stale.

They look like any constant, such as a table of positions, so it takes evidence to tell them apart.
A value counts as *derived* from a weight if the module's source code computes it from that weight,
if autograd has recorded that, or if it repeats that weight's numbers.
"""

import ast
import contextlib
import functools
import inspect
import textwrap
import zlib
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from asyncrl.errors import RequestError
from asyncrl.models.torch.attributes import AsBound, Place, address_of, is_same
from asyncrl.models.torch.references import reachable, users_methods
from asyncrl.nests.nest import leaves

_OF_THE_FORM = ("shape", "size", "dim", "ndim", "numel", "device", "dtype", "len", "range")
_TAKE_A_FORM = ("to", "type_as", "view_as", "reshape_as", "expand_as")
"""Names that use only a tensor's shape, dtype or device, and none of its numbers."""
_SAMPLE = 64
_LEAST_SAMPLE = 4


class Derived:
    """A module's derived values. Give it the user's module, which has autograd's record."""

    def __init__(self, module: nn.Module, as_bound: AsBound) -> None:
        self._as_bound = as_bound
        self._sources: dict[Place, dict[str, int]] = {}
        """For each derived value: the names of its weights, with their checksums at the time."""
        weights = _weights_of(module)
        for place in as_bound.values:
            holder = place.holder_in(module)
            # torch's `weight_norm` and `prune` compute their `weight` afresh in such a hook.
            if getattr(holder, "_forward_pre_hooks", None) and place.name == "weight":
                continue
            if not (numbers := _floats_in(place.value_in(module))):
                continue
            recorded = [one for tensor in numbers for one in _by_autograd(tensor)]
            found = set(map(address_of, [*recorded, *_by_source_code(holder, place.name)])) - {0}
            samples = [one for one in map(_sample_of, numbers) if len(one) >= _LEAST_SAMPLE]
            sources = [
                name
                for name, weight in weights.items()
                if address_of(weight) in found or any(_has_all(weight, one) for one in samples)
            ]
            if sources:
                self._sources[place] = {name: _checksum(weights[name]) for name in sources}

    def check(self, module: nn.Module) -> None:
        """After a load: clear each stale value that a pass computes again, and refuse any other."""
        weights = _weights_of(module) if self._sources else {}
        for place, sources in self._sources.items():
            changed = [name for name, old in sources.items() if _checksum(weights[name]) != old]
            # A hook of `load_state_dict` may have computed it afresh.
            if not changed or not is_same(place.value_in(module), self._as_bound.values[place]):
                continue
            if place.name not in self._as_bound.usage.assigned:
                raise RequestError(
                    f"the module computed its `{place}` from {changed[0]}, and would go on using "
                    "the old values; compute it in `forward` or in a functools.cached_property, "
                    "or make it a persistent buffer, which is published too"
                )
            _make_as_new(place.holder_in(module), place.name)


def _make_as_new(holder: Any, name: str) -> None:
    """Clear a cache that a pass had filled before the module was bound."""
    kind: type = type(holder)
    formulas = _formulas_of(kind).get(_Term("", f"self.{name}"), [])
    match [formula.value for formula in formulas if formula.method == "__init__"]:
        case []:
            delattr(holder, name)
        case [ast.Constant(value=None)]:
            setattr(holder, name, None)


def _weights_of(module: nn.Module) -> dict[str, Tensor]:
    state = module.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _floats_in(nest: Any) -> list[Tensor]:
    found = []
    for leaf in leaves(nest):
        if isinstance(leaf, float | np.ndarray | np.floating):
            if np.asarray(leaf).dtype.kind in "fi":
                found.append(torch.tensor(np.array(leaf, np.float64)))
        elif isinstance(leaf, Tensor):
            found.append(leaf)
    return found


def _checksum(weight: Tensor) -> int:
    flat = weight.detach().cpu().contiguous().reshape(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def _by_autograd(tensor: Tensor) -> list[Tensor]:
    steps = reachable(
        [tensor.grad_fn], lambda one: [n for n, _ in one.next_functions] if one else []
    )
    return [step.variable for step in steps if hasattr(step, "variable")]


def _sample_of(tensor: Tensor) -> list[float]:
    """Some of its numbers. Round ones, such as 0.5, would prove nothing, and are left out."""
    flat = tensor.detach().reshape(-1)
    sample = flat[:: max(1, len(flat) // _SAMPLE)].real.float().cpu().unique()
    return sample[sample != sample.half().float()].tolist()


def _has_all(weight: Tensor, numbers: list[float]) -> bool:
    return weight.dtype is torch.float32 and all((weight == one).any() for one in numbers)


# Reading the source code


class _Term(NamedTuple):
    """A variable or an attribute, such as `self.layers[0].weight`."""

    method: str
    """The method whose local variable it is, or "" if it starts with `self`."""
    text: str
    is_called: bool = False


class _Formula(NamedTuple):
    method: str
    value: ast.expr


def _by_source_code(holder: Any, name: str) -> list[Tensor]:
    """The tensors that the holder's methods use in what they assign to its attribute `name`."""
    kind: type = type(holder)
    formulas = _formulas_of(kind)
    terms = [_Term("", f"self.{name}")]
    for term in terms:  # The list grows meanwhile.
        for formula in formulas.get(term._replace(is_called=False), ()):
            terms += set(_terms_of(formula.value, formula.method)).difference(terms)
    found: list[Tensor] = []
    for term in terms:
        with contextlib.suppress(Exception):  # It may be a local variable, or no longer exist.
            # A term has only names, attributes and constant indices, so this merely looks it up.
            value = eval(term.text, {"__builtins__": {}, "self": holder})
            if isinstance(value, Tensor):
                found.append(value)
            elif isinstance(value, nn.Module) and term.is_called:
                found += _weights_of(value).values()
    return found


@functools.lru_cache(maxsize=256)
def _formulas_of(kind: type) -> dict[_Term, list[_Formula]]:
    """What the class's methods assign to each variable and attribute, and what each returns."""
    formulas: dict[_Term, list[_Formula]] = {}
    for method, functions in users_methods([kind]).items():
        for node in (node for function in functions for node in _nodes_of(function)):
            match node:
                case ast.Assign(targets=targets, value=value):
                    names = [ast.unparse(n) for one in targets for n in getattr(one, "elts", [one])]
                case ast.AnnAssign(target=target, value=ast.expr() as value):
                    names = [ast.unparse(target)]
                case ast.Call(
                    func=ast.Attribute(attr="register_buffer"),
                    args=[ast.Constant(value=str(buffer)), value, *_],
                ):
                    names = [f"self.{buffer}"]
                case ast.Return(value=ast.expr() as value):
                    names = [f"self.{method}"]
                case _:
                    continue
            for name in names:
                formulas.setdefault(_term(name, method), []).append(_Formula(method, value))
    return formulas


def _term(text: str, method: str, is_called: bool = False) -> _Term:
    return _Term("" if text.startswith("self.") else method, text, is_called)


def _nodes_of(method: FunctionType) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(method)))))
    except (OSError, SyntaxError):  # It was typed at a prompt, and has no file.
        return iter(())


def _terms_of(node: ast.AST, method: str) -> Iterator[_Term]:
    """The terms whose numbers a formula may use."""
    inner: Iterable[ast.AST] = ast.iter_child_nodes(node)
    match node:
        case ast.Attribute(attr=name) | ast.Call(func=ast.Name(id=name)) if name in _OF_THE_FORM:
            return
        case ast.Call(func=ast.Attribute(attr=name)) if name.startswith("new_") or "_like" in name:
            return
        case ast.Call(func=ast.Attribute(attr=name, value=tensor)) if name in _TAKE_A_FORM:
            inner = [tensor]
        case ast.Call(func=function) if _is_lookup(function):
            yield _term(ast.unparse(function), method, is_called=True)
        case ast.expr() if _is_lookup(node):
            yield _term(ast.unparse(node), method)
    for child in inner:
        yield from _terms_of(child, method)


def _is_lookup(node: ast.expr) -> bool:
    match node:
        case ast.Attribute(value=inner) | ast.Subscript(value=inner, slice=ast.Constant()):
            return _is_lookup(inner)
    return isinstance(node, ast.Name)
