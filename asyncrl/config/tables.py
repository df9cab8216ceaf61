"""TOML tables to dataclasses and back, with errors that name the key.

msgspec converts and checks each value, however nested its type. This module adds what a config
needs: a suggestion for an unknown key, the word "none", the refusal of NaN, and the dotted key in
each error.

msgspec is given one value at a time, and never the whole dataclass. It would refuse a user's
`Settings` for an `InitVar`, for a field that `__post_init__` fills, or for a type that it does not
know (`str | Path`), even on a key that the file leaves out.
"""

import dataclasses
import difflib
import math
import os
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING
from typing import Any, TypeVar

import msgspec
import numpy as np

from asyncrl.config import arguments
from asyncrl.config.objects import Given
from asyncrl.errors import ConfigError

T = TypeVar("T")

UNSET = "none"
"""TOML has no null, so this word clears an optional key."""


def from_table(kind: type[T], table: Any, path: str = "") -> T:
    """`path` is the table's dotted key, for errors."""
    if not isinstance(table, Mapping):
        raise ConfigError(f"{path} must be a table, not {table!r}")
    prefix = f"{path}." if path else ""
    fields = _keys_of(kind)
    hints = typing.get_type_hints(kind, include_extras=True)
    values = {}
    for name, value in table.items():
        if name not in fields:
            raise ConfigError(f"unknown key {prefix + name!r}; {suggest(name, fields)}")
        if arguments.are_arguments(name) and isinstance(value, Mapping):
            key = prefix + name
            values[name] = {one: arguments.read(v, f"{key}.{one}") for one, v in value.items()}
        else:
            values[name] = _from_value(plain_value(value), hints[name], prefix + name)
    for name, field in fields.items():
        is_required = field.default is MISSING and field.default_factory is MISSING
        if is_required and name not in values:
            raise ConfigError(f"the key {prefix}{name} is required")
    try:
        return kind(**values)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def to_table(instance: Any) -> dict[str, Any]:
    table = {}
    for name, field in _keys_of(instance).items():
        value = getattr(instance, name)
        is_unset_by_default = value is None and field.default is None
        if not is_unset_by_default:
            table[name] = _to_entry(name, value)
    return table


def plain_value(value: Any) -> Any:
    """With Python's own numbers, lists and strings for those of NumPy, and for paths."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.floating):  # `tolist` would leave a long double as it is.
        return float(value)
    if hasattr(type(value), "tolist"):
        return plain_value(value.tolist())
    if type(value) in (tuple, list):
        return type(value)(map(plain_value, value))
    if type(value) is dict:
        return {plain_value(key): plain_value(item) for key, item in value.items()}
    return value


def changed_keys(instance: Any, key: str) -> Iterator[str]:
    """Yield the key if it differs from its default.

    For a table, yield each of its keys that does.
    """
    value = instance
    for name in key.split("."):
        fields = _keys_of(value) if dataclasses.is_dataclass(value) else {}
        if name not in fields:
            raise ConfigError(f"unknown key {key!r}; {suggest(name, fields)}")
        field = fields[name]
        value = getattr(value, name)
    if dataclasses.is_dataclass(value):
        for inner in _keys_of(value):
            yield from changed_keys(instance, f"{key}.{inner}")
        return
    default = field.default if field.default_factory is MISSING else field.default_factory()
    if default is MISSING or _to_entry(name, value) != _to_entry(name, default):
        yield key


def suggest(name: str, known: Iterable[str]) -> str:
    known = list(known)
    if close := difflib.get_close_matches(name.lower(), known, n=1):
        return f"did you mean {close[0]!r}?"
    return f"the choices are: {', '.join(known) or 'none'}"


def _keys_of(dataclass: Any) -> dict[str, dataclasses.Field[Any]]:
    """The fields that a file may set."""
    return {field.name: field for field in dataclasses.fields(dataclass) if field.init}


def _from_value(value: Any, hint: Any, key: str) -> Any:
    if isinstance(value, Given) and (hint in (str, Any) or str in typing.get_args(hint)):
        return value
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return from_table(hint, value, key)
    is_optional = type(None) in typing.get_args(hint)
    if is_optional and isinstance(value, str) and value.lower() == UNSET:
        return None
    if isinstance(value, float) and math.isnan(value):
        raise ConfigError(f"{key} must be a number, not nan")
    try:
        # Not strict, so that 1e6 and "100" are integers.
        return msgspec.convert(value, hint, strict=False, dec_hook=_construct)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{key} cannot be {value!r}: {_cause(error, value, hint)}") from None


def _construct(kind: type, value: Any) -> Any:
    """Build a type that msgspec does not know.

    `np.ndarray(value)` would read the value as a shape.
    """
    return np.array(value) if (typing.get_origin(kind) or kind) is np.ndarray else kind(value)


def _cause(error: msgspec.ValidationError, value: Any, hint: Any) -> str:
    """msgspec's error, reworded for someone who writes a config."""
    if typing.get_origin(hint) is typing.Literal:
        return suggest(str(value), map(str, typing.get_args(hint)))
    return str(error).replace("`", "").replace(" | null", "").replace("Expected", "expected")


def _to_entry(name: str, value: Any) -> Any:
    if arguments.are_arguments(name) and isinstance(value, Mapping):
        return {str(key): arguments.written(item) for key, item in value.items()}
    return _to_value(value)


def _to_value(value: Any) -> Any:
    """Convert a value for TOML, recursively, since a None or a dataclass may lie at any depth."""
    value = plain_value(value)
    if value is None:
        return UNSET
    if isinstance(value, Given):
        return value
    if dataclasses.is_dataclass(value):
        return to_table(value)
    if isinstance(value, tuple | list):
        return [_to_value(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _to_value(item) for key, item in value.items()}
    return msgspec.to_builtins(value, enc_hook=_to_builtin)


def _to_builtin(value: Any) -> Any:
    """Convert what msgspec finds inside other containers, such as a set of paths."""
    if (plain := plain_value(value)) is not value:
        return plain
    raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
