"""Reading the run folders and checkpoints of earlier formats.

A run's config.toml and each of its checkpoints name their own format, since a resumed run may hold
several. Whatever is read passes through the migrations from its format on, so that the rest of
asyncrl sees only the present one. They work in memory, and never change a file.

To change what is stored, add a `Migration` to `_MIGRATIONS`, which raises `FORMAT`. A migration
spells out its keys and values, because it must stay the same when the code around it changes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from asyncrl.nests.nest import Nest, map_leaves

Table = dict[str, Any]
"""A config, as its file has it."""
Store = dict[str, Nest]


class Migration(NamedTuple):
    """From one format to the next. Both functions work in place."""

    config: Callable[[Table], None]
    store: Callable[[Store], None]


# From format 1 to 2. The first runs of format 1 lack some keys that the later ones have.

_ABSENT_ENV_KEYS = {"channel_axis": "shorter", "pad_images": False, "scale_wide_actions": False}
_ABSENT_SETTINGS: dict[str, Table] = {
    "ppo": {"masks": False},
    "dqn": {"masks": False, "epsilon_over": "worker"},
    "selfplay": {"against": "length"},
    "pathplan": {"view": "whole"},
    "efficientzero": {"temperature_by": "episode", "first_priority": "error", "masks": False},
}
"""How runs without these keys behaved, by agent. Any other absent key means its default."""

KEYS_WITH_EARLIER_DEFAULTS = [("env", key) for key in _ABSENT_ENV_KEYS] + [
    ("settings", key) for settings in _ABSENT_SETTINGS.values() for key in settings
]
"""Pairs of a table and a key. A config in place of a run's own takes these from the run."""


def _config_from_1(config: Table) -> None:
    _fill_in(config, "env", _ABSENT_ENV_KEYS)
    _fill_in(config, "settings", _ABSENT_SETTINGS.get(str(config.get("agent")), {}))
    _remove(config, "rollout", "try_one_core")
    settings: Any = config["settings"]
    is_selfplay = config.get("agent") == "selfplay" and isinstance(settings, dict)
    if is_selfplay and settings.get("game", "tsp") != "tsp":  # It did nothing, and would warn.
        _remove(config, "settings", "against")


def _store_from_1(store: Store) -> None:
    """The first runs restored each kept tensor on the CPU, and recorded no optimiser settings."""
    for key, kept in store.items():
        if key.startswith("run/kept/") and isinstance(kept, dict) and "state" in kept:
            kept.setdefault("on_device", map_leaves(lambda _: False, kept["state"]))
            kept.setdefault("made_with", [])


_MIGRATIONS = {1: Migration(_config_from_1, _store_from_1)}
"""The migrations, by the format that each starts from."""

FORMAT = max(_MIGRATIONS) + 1
"""The format that this asyncrl writes."""


def is_readable(stored_format: object) -> bool:
    return type(stored_format) is int and 1 <= stored_format <= FORMAT


def refusal(path: object, stored_format: object) -> str:
    """The error's text for a format that is not readable."""
    return (
        f"{path} has format {stored_format!r}, and this asyncrl reads formats 1 to {FORMAT}; "
        "upgrade asyncrl"
    )


def migrate_config(config: Table, stored_format: int) -> None:
    for number in range(stored_format, FORMAT):
        _MIGRATIONS[number].config(config)


def migrate_store(store: Store, stored_format: int) -> None:
    for number in range(stored_format, FORMAT):
        _MIGRATIONS[number].store(store)


# A hand-edited config may have another value in place of a table. The schema then refuses it.


def _fill_in(config: Table, name: str, values: Table) -> None:
    table = config.get(name, {})
    if isinstance(table, dict):
        config[name] = values | table


def _remove(config: Table, name: str, key: str) -> None:
    table = config.get(name)
    if isinstance(table, dict):
        table.pop(key, None)
