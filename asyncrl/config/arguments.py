"""Keyword arguments for the user's own code, such as `env.kwargs`, which arrive as they were given.

A config travels, and is stored, as TOML. A value that TOML lacks is written as a table that names
its type, such as `{"<python>" = "tuple", value = [4, 3]}`. Any other object travels as a `Given`,
so the run's folder has only its name.
"""

import datetime
import json
from pathlib import Path, PosixPath
from typing import Any

import numpy as np

from asyncrl.config.objects import Given, nameless, refuse_lost
from asyncrl.errors import ConfigError

TYPE = "<python>"
_ORDER = "<order>"
_OF_TOML = str, bool, int, float
_TIMES = datetime.datetime, datetime.date, datetime.time
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


class _Unwritable(Exception):
    """A value holds an object that only pickle can carry."""


def are_arguments(key: str) -> bool:
    return key.endswith("kwargs")


def is_typed(value: Any) -> bool:
    """Whether it is a table that stands for one value."""
    return type(value) is dict and TYPE in value


def written(argument: Any) -> Any:
    """One argument, for a table. Writing it a second time changes nothing."""
    try:
        return argument if is_typed(argument) else _written(argument)
    except _Unwritable:
        return {TYPE: "object", "value": nameless(argument)}


def _written(value: Any) -> Any:
    kind = type(value)
    if kind in (str, PosixPath) and not _is_unicode(str(value)):
        raise _Unwritable
    if kind in _OF_TOML or is_typed(value):
        return value
    if kind is list:
        return list(map(_written, value))
    if kind is dict and all(type(key) is str for key in value):
        return {key: _written(item) for key, item in value.items()}
    if kind is dict:
        return {TYPE: "dict", "value": [_written([key, item]) for key, item in value.items()]}
    if kind in _COLLECTIONS.values():
        return {TYPE: kind.__name__, "value": list(map(_written, value))}
    if value is None:
        return {TYPE: "None"}
    if kind is PosixPath:
        return {TYPE: "path", "value": str(value)}
    if kind is bytes:
        return {TYPE: "bytes", "value": value.hex()}
    if kind in _TIMES and not getattr(value, "tzinfo", None):
        return {TYPE: kind.__name__, "value": value.isoformat()}
    is_array = kind is np.ndarray or isinstance(value, np.generic)
    if is_array and value.dtype.kind in "biufU" and value.dtype.char != "g":
        fields = {"dtype": value.dtype.str, "value": value.ravel().tolist()}
        shape = {"shape": list(value.shape)} if kind is np.ndarray else {}
        return {TYPE: "array" if shape else "scalar", **shape, **fields}
    raise _Unwritable


def _is_unicode(text: str) -> bool:
    """A file's name may hold bytes that are not, and TOML has no way to write those."""
    return text == text.encode(errors="replace").decode()


def with_order_noted(value: Any, is_argument: bool = False) -> Any:
    """For writing a table as TOML, which moves each inner table behind the other keys."""
    if type(value) is list:
        return [with_order_noted(item, is_argument) for item in value]
    if type(value) is not dict:
        return value
    table = {k: with_order_noted(v, is_argument or are_arguments(k)) for k, v in value.items()}
    may_move = any(_has_tables(item) for item in list(table.values())[:-1])
    return table | {_ORDER: list(table)} if is_argument and may_move else table


def in_noted_order(value: Any) -> Any:
    """The inverse of `with_order_noted`."""
    if type(value) is list:
        return list(map(in_noted_order, value))
    if type(value) is not dict:
        return value
    noted = value.pop(_ORDER, None)
    first = [key for key in noted if key in list(value)] if type(noted) is list else []
    return {key: in_noted_order(value[key]) for key in dict.fromkeys([*first, *value])}


def _has_tables(value: Any) -> bool:
    return type(value) is dict or (type(value) is list and any(map(_has_tables, value)))


def read(value: Any, key: str) -> Any:
    """The inverse of `written`. Containers and arrays are new ones. `key` is for errors."""
    if type(value) is list:
        return [read(item, key) for item in value]
    if not is_typed(value):
        return (
            {name: read(item, key) for name, item in value.items()}
            if type(value) is dict
            else value
        )
    try:
        return _read_typed(value[TYPE], read(value.get("value"), key), value, key)
    except ConfigError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError):
        raise ConfigError(f"{key} cannot be {value!r:.200}: it is not as a run writes it") from None


def _read_typed(kind: str, value: Any, fields: dict[str, Any], key: str) -> Any:
    match kind:
        case "None":
            return None
        case "dict":
            return dict(value)
        case "path":
            return Path(value)
        case "bytes":
            return bytes.fromhex(value)
        case "datetime" | "date" | "time":
            return getattr(datetime, kind).fromisoformat(value)
        case "array":
            return np.array(value, fields["dtype"]).reshape(fields["shape"])
        case "scalar":
            return np.array(value, fields["dtype"])[0]
        case "object" if isinstance(value, Given):
            return value.target
        case "object":
            refuse_lost(value, key)
    return _COLLECTIONS[kind](value)


def as_text(arguments: dict[str, Any]) -> str:
    """For comparing and sending them. An object is only its name."""
    return json.dumps({name: written(arguments[name]) for name in sorted(arguments)})


def from_text(text: str, key: str) -> dict[str, Any]:
    return dict(read(json.loads(text), key))


def fresh(value: Any) -> Any:
    """A copy for one environment, which may change its lists and arrays. Objects are shared."""
    kind = type(value)
    if kind is dict:
        return {key: fresh(item) for key, item in value.items()}
    if kind in (list, tuple):
        return kind(map(fresh, value))
    return value.copy() if kind in (set, np.ndarray) else value
