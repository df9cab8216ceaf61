"""The sizes that a server accepts."""

from dataclasses import dataclass, fields

from asyncrl.errors import ConfigError

MOST_OBJECTS = 1 << 19
"""Decoding this many holds a loop for about a quarter of a second."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a server refuses to exceed. Clients learn these in the handshake."""

    message_bytes: int = 1 << 30
    """The size of one request, except those that carry weights."""
    weights_bytes: int = 8 << 30
    """The size of one `publish`, `commit` or `checkpoint` request."""
    credit_bytes: int = 32 << 20
    """The size of one client's unanswered requests of one kind to one name."""
    nest_depth: int = 64
    """How deep containers may lie inside containers."""
    objects: int = MOST_OBJECTS
    """The values in one request. A `commit` or a `checkpoint` may have 16 times as many."""
    rows: int = 1 << 24
    """The rows of one `many`."""
    store_bytes: int = 8 << 30
    """The memory of all the store's keys and values."""
    pinned_versions: int = 64
    """How many different versions of one key may be pinned at once."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int) or value < 1:
                raise ConfigError(f"limit {field.name} must be a positive integer, not {value!r}")
