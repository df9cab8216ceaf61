"""Structured log lines, handed to the standard `logging` so that the host decides what shows."""

import logging
from collections.abc import MutableMapping
from typing import Any

import structlog


def printable(text: str) -> str:
    """Escape what a terminal would act on. Line breaks and tabs stay."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def _render(_logger: object, _level: str, fields: MutableMapping[str, Any]) -> Any:
    """The line as text, and its fields as the record's attribute `fields`."""
    extra = {"fields": dict(fields)}
    event, trace = fields.pop("event"), fields.pop("exception", None)
    pairs = {**fields.pop("figures", {}), **fields}  # Users name their figures, "event" included.
    shown = (f"{n if n.isidentifier() else repr(n)}={value!r}" for n, value in pairs.items())
    line = " ".join([event, *shown])
    return (f"{line}\n{printable(trace)}" if trace else line,), {"extra": extra}


log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("asyncrl"),
    processors=[structlog.stdlib.filter_by_level, structlog.processors.format_exc_info, _render],
    wrapper_class=structlog.stdlib.BoundLogger,
)
