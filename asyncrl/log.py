"""Structured log lines, handed to the standard `logging` so that the host decides what shows."""

import logging
import re
from collections.abc import MutableMapping
from typing import Any

import structlog

from asyncrl.errors import trace_of

_CONTINUATION = "  | "


def printable(text: str) -> str:
    """Escape what a terminal would act on. Line breaks and tabs stay."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """`printable`, with line breaks escaped too."""
    return printable(text).replace("\n", "\\n")


def one_entry(text: str) -> str:
    """Like `printable`.

    Each line after the first is marked, so that none looks like a new entry.
    """
    unmarked = rf"\n(?!{re.escape(_CONTINUATION)})"
    return re.sub(unmarked, f"\n{_CONTINUATION}", printable(text.rstrip("\n")))


def _render(_logger: object, _level: str, fields: MutableMapping[str, Any]) -> Any:
    """The line as text, and its fields as the record's attribute `fields`."""
    extra = {"fields": dict(fields)}
    event = fields.pop("event")
    trace = fields.pop("exception", None)
    pairs = {**fields.pop("figures", {}), **fields}  # Users name their figures, "event" included.
    shown = (f"{n if n.isidentifier() else repr(n)}={value!r}" for n, value in pairs.items())
    line = one_line(" ".join([event, *shown]))
    return (one_entry(f"{line}\n{trace}") if trace else line,), {"extra": extra}


def _format_exception(exc_info: Any) -> str:
    return trace_of(exc_info[1])


log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("asyncrl"),
    processors=[
        structlog.stdlib.filter_by_level,
        structlog.processors.ExceptionRenderer(_format_exception),
        _render,
    ],
    wrapper_class=structlog.stdlib.BoundLogger,
)
