"""Layouts: a row's containers, shapes and dtypes. Rows of one layout can be stacked.

Layouts are the keys of caches, so two are equal only if they rebuild the same row. A layout travels
as plain lists: `describe_layout` writes those, and `read_layout` checks and reads them.
"""

import functools
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, Literal, TypeAlias

import msgspec
import numpy as np

from asyncrl.nests.codec import dtype_named
from asyncrl.nests.named import stand_in_for
from asyncrl.nests.nest import Nest, plain, too_deep

TEXT = np.dtype(object)
_CONTAINERS = {"tuple": tuple, "list": list, "dict": dict}


class Leaf(msgspec.Struct, frozen=True):
    """An array, or with the shape `()` a number."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class RaggedLeaf(msgspec.Struct, frozen=True):
    """A leaf of rows that do not stack. An array may have another shape in each row."""

    kind: Literal["array", "scalar", "plain", "nest"]
    dtype: np.dtype[Any] | None = None


class Container(msgspec.Struct, frozen=True):
    kind: Any
    """`tuple`, `list`, `dict`, or the stand-in of a named tuple."""
    children: tuple["Layout", ...]
    keys: tuple[str | int, ...] = ()
    """The keys, if it is a dict."""


Layout: TypeAlias = Leaf | RaggedLeaf | Container | None

NO_KEYWORDS = Container(dict, ())


class _KeysWithBools(tuple[str | int, ...]):
    """A tuple of keys that tells `True` from 1, which a plain tuple does not."""

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(repr(self))


@functools.lru_cache(maxsize=1024, typed=True)  # or 1.0 would pass once 1 has
def plain_keys(*keys: Any) -> tuple[str | int, ...]:
    """A dict's keys as they travel, or an error."""
    found = tuple(plain(dict.fromkeys(keys)))
    return _KeysWithBools(found) if bool in map(type, found) else found


def shared_layout(one: Layout, other: Layout) -> Layout:
    """The layout in which rows of both layouts can be stacked, or None if there is none.

    A plain tuple takes the names of a named tuple, since a stored nest may have no names.
    """
    if one == other:
        return one
    if not (isinstance(one, Container) and isinstance(other, Container)):
        return None
    named = {one.kind, other.kind} - {tuple}
    kind = named.pop() if named else tuple
    kinds_fit = not named and (one.kind is other.kind or issubclass(kind, tuple))
    if not kinds_fit or len(one.children) != len(other.children) or one.keys != other.keys:
        return None
    children = []
    for pair in zip(one.children, other.children, strict=True):
        children.append(shared_layout(*pair))
        if children[-1] is None and pair != (None, None):
            return None
    return Container(kind, tuple(children), one.keys)


def with_any_numbers(layout: Layout) -> Layout:
    """The layout, with one dtype for all of its single numbers, so that 0 and 0.5 are alike."""
    if isinstance(layout, Container):
        return Container(layout.kind, tuple(map(with_any_numbers, layout.children)), layout.keys)
    is_number = isinstance(layout, Leaf) and not layout.shape and layout.dtype.kind in "biuf"
    return Leaf((), np.dtype(float)) if is_number else layout


def leaves_of(layout: Layout) -> list[Any]:
    """Each `Leaf`, or each `RaggedLeaf`, in order. None is no leaf."""
    if isinstance(layout, Container):
        return [leaf for child in layout.children for leaf in leaves_of(child)]
    return [] if layout is None else [layout]


def rebuild(layout: Layout, leaves: Iterator[Any]) -> Nest:
    """The nest of this layout, with `leaves` in the places of its own."""
    if type(layout) is not Container:
        return None if layout is None else next(leaves)
    children = []
    for child in layout.children:
        children.append(rebuild(child, leaves))
    kind = layout.kind
    if kind is dict:
        return dict(zip(layout.keys, children, strict=True))
    return kind(children) if kind is tuple or kind is list else tuple.__new__(kind, children)


def rebuild_rows(layout: Layout, columns: Iterator[Iterable[Any]], count: int) -> Iterable[Nest]:
    """`count` nests of this layout. Each column has one leaf of every row.

    No Python runs for a row, which is what makes a large message cheap.
    """
    if type(layout) is not Container:
        return repeat(None, count) if layout is None else next(columns)
    children = [rebuild_rows(child, columns, count) for child in layout.children]
    rows = zip(*children, strict=True) if children else repeat((), count)
    kind = layout.kind
    if kind is dict:
        return map(dict, map(zip, repeat(layout.keys), rows))
    if kind is list:
        return map(list, rows)
    return rows if kind is tuple else map(tuple.__new__, repeat(kind), rows)


def describe_layout(layout: Layout) -> Any:
    match layout:
        case Container(kind, children, keys):
            described = [describe_layout(child) for child in children]
            if kind is dict:
                return ["dict", described, keys]
            if kind is tuple or kind is list:
                return [kind.__name__, described]
            return ["tuple", described, kind._label]
        case Leaf(shape, dtype):
            return ["text", shape] if dtype == TEXT else ["array", dtype.str, shape]
        case RaggedLeaf():
            return [layout.kind] if layout.dtype is None else [layout.kind, layout.dtype.str]
    return None


def read_layout(described: Any, stacks: bool, depth: int) -> Layout:
    """Check and read a described layout.

    With `stacks` its leaves have shapes, and otherwise none.
    """
    match described:
        case None:
            return None
        case ["tuple" | "list" | "dict" as name, list(children), *rest]:
            if depth == 0:
                raise too_deep()
            read = tuple(read_layout(child, stacks, depth - 1) for child in children)
            return _read_container(_CONTAINERS[name], read, rest)
        case ["array", str(dtype), list(shape)] if stacks and _is_shape(shape):
            return Leaf(tuple(shape), dtype_named(dtype))
        case ["text", list(shape)] if stacks and _is_shape(shape):
            return Leaf(tuple(shape), TEXT)
        case ["array" | "scalar" as name, str(dtype)] if not stacks:
            return RaggedLeaf(name, dtype_named(dtype))
        case ["plain" | "nest" as name] if not stacks:
            return RaggedLeaf(name)
    raise ValueError("a part of it is neither a container nor a leaf")


def _read_container(kind: Any, children: tuple[Layout, ...], rest: list[Any]) -> Container:
    """`rest` has a dict's keys, or a named tuple's label."""
    if kind is dict:
        keys = plain_keys.__wrapped__(*rest[0])
        if len(keys) == len(children):
            return Container(dict, children, keys)
    elif kind is tuple and len(rest) == 1 and isinstance(rest[0], str):
        named = stand_in_for(rest[0])
        if len(named._fields) == len(children):
            return Container(named, children)
    else:
        return Container(kind, children)
    raise ValueError("a container has more or fewer items than names")


def _is_shape(shape: list[Any]) -> bool:
    return len(shape) < 64 and all(type(size) is int and size >= 0 for size in shape)
