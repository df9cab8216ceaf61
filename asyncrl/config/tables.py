"""TOML tables to dataclasses and back, with errors that name the key."""

import dataclasses
import difflib
import math
import os
import typing
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from asyncrl.errors import ConfigError

T = TypeVar("T")

UNSET = "none"
"""TOML has no null, so this word clears an optional key."""


def from_table(kind: type[T], table: Any, path: str = "") -> T:
    if not isinstance(table, Mapping):
        raise ConfigError(f"{path} must be a table, not {table!r}")
    prefix = f"{path}." if path else ""
    fields = {field.name: field for field in dataclasses.fields(kind) if field.init}  # type: ignore[arg-type]
    hints = typing.get_type_hints(kind, include_extras=True)
    values = {}
    for name, value in table.items():
        if name not in fields:
            raise ConfigError(f"unknown key {prefix + name!r}; {suggest(name, fields)}")
        values[name] = _convert(value, hints[name], prefix + name)
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise ConfigError(f"the key {prefix}{name} is required")
    try:
        return kind(**values)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def to_table(instance: Any) -> dict[str, Any]:
    table = {}
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if field.init and (value is not None or field.default is not None):
            table[field.name] = _to_value(value)
    return table


def suggest(name: str, known: Iterable[str]) -> str:
    known = list(known)
    if close := difflib.get_close_matches(name.lower(), known, n=1):
        return f"did you mean {close[0]!r}?"
    return f"the choices are: {', '.join(known) or 'none'}"


def _to_value(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return to_table(value)
    if isinstance(value, tuple | list):
        return [_to_value(item) for item in value]
    if isinstance(value, dict):
        return {str(key): _to_value(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return UNSET if value is None else msgspec.to_builtins(value)


def _convert(value: Any, hint: Any, key: str) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return from_table(hint, value, key)
    if isinstance(value, str) and value.lower() == UNSET and type(None) in typing.get_args(hint):
        return None
    if isinstance(value, float) and math.isnan(value):
        raise ConfigError(f"{key} must be a number, not nan")
    try:
        # Not strict, so that 1e6 and "100" are integers.
        return msgspec.convert(value, hint, strict=False, dec_hook=lambda kind, text: kind(text))
    except msgspec.ValidationError as error:
        if typing.get_origin(hint) is typing.Literal:
            cause = suggest(str(value), map(str, typing.get_args(hint)))
        else:
            cause = (
                str(error).replace("`", "").replace(" | null", "").replace("Expected", "expected")
            )
        raise ConfigError(f"{key} cannot be {value!r}: {cause}") from None
