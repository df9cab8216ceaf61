"""Reading a module's source code, to see which tensors it has computed an attribute from."""

import ast
import contextlib
import functools
import inspect
import operator
import textwrap
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from asyncrl.models.torch.references import users_methods

_OF_THE_FORM = (
    "shape",
    "size",
    "dim",
    "ndim",
    "numel",
    "nelement",
    "device",
    "dtype",
    "len",
    "range",
)
_TAKE_A_FORM = ("to", "type_as", "view_as", "reshape_as", "expand_as")
"""Names that use only a tensor's shape, dtype or device, and none of its numbers."""
_PUT_INTO = ("append", "extend", "insert", "setdefault", "update")
"""Methods that keep their arguments, as do those of a tensor whose names end in "_"."""
_LINE = operator.attrgetter("line")


class _Term(NamedTuple):
    """A variable or an attribute, such as `self.layers[0].weight`."""

    method: str
    """The method whose local variable it is, or "" if it starts with `self`."""
    text: str
    is_called: bool = False
    line: int = 0
    """Where a local variable is read. Only the last assignment before that counts."""


class _Formula(NamedTuple):
    method: str
    value: ast.expr
    line: int


def tensors_behind(holder: Any, name: str) -> list[Tensor]:
    """The tensors that the holder's methods use in what they assign to its attribute `name`."""
    kind: type = type(holder)
    formulas = formulas_of(kind)
    terms = [_Term("", f"self.{name}")]
    for term in terms:  # The list grows meanwhile.
        given = formulas.get(_Term(term.method, term.text), [])
        if term.method:
            given = sorted((one for one in given if one.line < term.line), key=_LINE)[-1:]
        for formula in given:
            terms += set(_terms_of(formula.value, formula.method, formula.line)).difference(terms)
    found: list[Tensor] = []
    for term in terms[1:]:
        with contextlib.suppress(Exception):  # It may be a local variable, or no longer exist.
            # A term has only names, attributes and constant indices, so this merely looks it up.
            text = _through_self(term, formulas)
            value = eval(text, {"__builtins__": {}, "self": holder})
            if isinstance(value, Tensor):
                found.append(value)
            elif isinstance(value, nn.Module) and term.is_called:
                found += [*value.parameters(), *value.buffers()]
    return found


def _through_self(term: _Term, formulas: dict[_Term, list[_Formula]]) -> str:
    """After `self.a = layer` or `layer = self.a`, `layer.weight` is `self.a.weight`."""
    variable, dot, rest = term.text.partition(".")
    for other, given in formulas.items() if term.method else ():
        for formula in (one for one in given if one.method == term.method):
            names = other.text, ast.unparse(formula.value)
            for local, own in names, names[::-1]:
                is_alias = _is_lookup(formula.value) and own.startswith("self.")
                if local == variable and is_alias:
                    return own + dot + rest
    return term.text


@functools.lru_cache(maxsize=256)
def formulas_of(kind: type) -> dict[_Term, list[_Formula]]:
    """What the class's methods assign to each variable and attribute, and what each returns."""
    formulas: dict[_Term, list[_Formula]] = {}
    for method, functions in users_methods([kind]).items():
        for node in (node for function in functions for node in _nodes_of(function)):
            for name, value in _assignments_in(node, method):
                formula = _Formula(method, value, getattr(node, "lineno", 0))
                formulas.setdefault(_term(name, method), []).append(formula)
    return formulas


def _assignments_in(node: ast.AST, method: str) -> list[tuple[str, ast.expr]]:
    """Putting a value into a container or a tensor counts as assigning to it."""
    match node:
        case ast.Assign(targets=targets, value=value):
            places = [place for one in targets for place in getattr(one, "elts", [one])]
            return [(ast.unparse(place).partition("[")[0], value) for place in places]
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            return [(ast.unparse(target), value)]
        case ast.For(target=target, iter=items) | ast.comprehension(target=target, iter=items):
            return [(ast.unparse(target), ast.Subscript(items, ast.Constant(0), ast.Load()))]
        case ast.Call(
            func=ast.Attribute(attr="register_buffer"),
            args=[ast.Constant(value=str(buffer)), value, *_],
        ):
            return [(f"self.{buffer}", value)]
        case ast.Call(func=ast.Attribute(attr=name, value=target), args=[*_, value]):
            keeps = name in _PUT_INTO or (name.endswith("_") and not name.endswith("__"))
            return [(ast.unparse(target).removesuffix(".data"), value)] if keeps else []
        case ast.Return(value=ast.expr() as value):
            return [(f"self.{method}", value)]
    return []


def _term(text: str, method: str, is_called: bool = False, line: int = 0) -> _Term:
    if text.startswith("self."):
        return _Term("", text, is_called)
    return _Term(method, text, is_called, line)


def _nodes_of(method: FunctionType) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(method)))))
    except (OSError, SyntaxError):  # It was typed at a prompt, and has no file.
        return iter(())


def _terms_of(node: ast.AST, method: str, line: int) -> Iterator[_Term]:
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
            yield _term(ast.unparse(function), method, True, line)
        case ast.expr() if _is_lookup(node):
            yield _term(ast.unparse(node), method, line=line)
    for child in inner:
        yield from _terms_of(child, method, line)


def _is_lookup(node: ast.expr) -> bool:
    match node:
        case ast.Attribute(value=inner) | ast.Subscript(value=inner, slice=ast.Constant()):
            return _is_lookup(inner)
    return isinstance(node, ast.Name)
