"""Named tuples, which travel as their items and a *label*: their class's name and their fields.

A receiver must not import a class that a peer names. So it makes a *stand-in* for each label: a
class of that name, with those fields and the methods of any named tuple. `collections.namedtuple`
is not safe for this, since it passes the fields to `eval`.
"""

import collections
import functools
import weakref
from collections.abc import Iterable
from typing import Any

from asyncrl.errors import RequestError

_LONGEST_LABEL = 4096  # characters
_MOST_STAND_INS = 10_000  # Each takes kilobytes, and a peer can ask for one with a few bytes.

_stand_ins: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def stand_in_for(label: str) -> Any:
    """The class for a label such as "Output logits value". A bad label raises ValueError."""
    if kind := _stand_ins.get(label):
        return kind
    if len(_stand_ins) >= _MOST_STAND_INS:
        raise RequestError(
            f"{_MOST_STAND_INS:,} kinds of named tuple are in use already, so there is no room "
            f"for {label[:80]!r}; use a dict for fields that vary"
        )
    return _stand_ins.setdefault(label, _new_stand_in(label))


@functools.lru_cache(maxsize=1024)
def travels_as(kind: type) -> Any:
    """The stand-in for a subclass of tuple, or `tuple` if its fields do not fit in a label."""
    # The second is for those written in C, such as the result of `torch.max`.
    fields = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", None)
    if not fields or getattr(kind, "n_unnamed_fields", False):
        return tuple
    try:
        return stand_in_for(" ".join([kind.__name__, *fields]))
    except (TypeError, ValueError):
        return tuple


def _new_stand_in(label: str) -> type:
    name, *fields = label[: _LONGEST_LABEL + 1].split(" ")
    are_names = name.isidentifier() and all(map(_is_field, fields))
    if len(label) > _LONGEST_LABEL or not are_names or len(set(fields)) < len(fields):
        raise ValueError(f"{label[:80]!r} is not the name and the fields of a named tuple")
    namespace = {field: _getter(index) for index, field in enumerate(fields)}
    described = {"_label": label, "_fields": tuple(fields), "__match_args__": tuple(fields)}
    # torch takes a class for a named tuple only if `tuple` is its one base.
    return type(name, (tuple,), namespace | described | _METHODS)


def _is_field(name: str) -> bool:
    """`namedtuple` gives names such as `_1` to the fields that it renames."""
    return name.isidentifier() and (not name.startswith("_") or name[1:].isdigit())


@functools.cache
def _getter(index: int) -> Any:
    """The getter that `namedtuple` uses, which `torch.compile` can trace."""
    return collections._tuplegetter(index, None)  # type: ignore[attr-defined]


def _new(kind: Any, /, *items: Any, **named: Any) -> Any:
    rest = kind._fields[len(items) :]
    if len(items) > len(kind._fields) or named.keys() != set(rest):
        raise TypeError(f"{kind.__name__} takes one value for each of {kind._fields}")
    return tuple.__new__(kind, (*items, *[named[field] for field in rest]))


def _make(kind: Any, items: Iterable[Any]) -> Any:
    made = tuple.__new__(kind, items)
    if len(made) != len(kind._fields):
        raise TypeError(f"{kind.__name__} has {len(kind._fields)} fields, not {len(made)}")
    return made


def _asdict(self: Any) -> dict[str, Any]:
    return dict(zip(self._fields, self, strict=True))


def _replace(self: Any, /, **changes: Any) -> Any:
    return type(self)(**_asdict(self) | changes)


def _repr(self: Any) -> str:
    fields = ", ".join(f"{field}={item!r}" for field, item in _asdict(self).items())
    return f"{type(self).__name__}({fields})"


def _reduce(self: Any) -> tuple[Any, ...]:
    """For `copy` and `pickle`, which could not find the class by its name."""
    return _from_label, (self._label, tuple(self))


def _from_label(label: str, items: tuple[Any, ...]) -> Any:
    return stand_in_for(label)._make(items)


_METHODS: dict[str, Any] = {
    "__slots__": (),
    "__new__": _new,
    "__repr__": _repr,
    "__reduce__": _reduce,
    "_make": classmethod(_make),
    "_asdict": _asdict,
    "_replace": _replace,
    "_field_defaults": {},
}
