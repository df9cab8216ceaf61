"""What a parent tells a child process, and how records cross the pipes between them."""

import copy
import functools
import json
import operator
import signal
from pathlib import Path
from typing import Any, Self

import msgspec

from asyncrl.config.loading import config_from, table_of
from asyncrl.config.objects import Given, from_pickle
from asyncrl.config.schema import Config
from asyncrl.nests.nest import map_leaves
from asyncrl.rollout.registered import carry
from asyncrl.run.roles.records import Role

STOP_SIGNALS = {"interrupt": signal.SIGTERM, "failure": signal.SIGUSR1, "callback": signal.SIGUSR2}
"""By the cause that a server then gives as `stopped_by`."""


class Assignment(msgspec.Struct, kw_only=True):
    """It goes through a pipe, so its secret shows in no process list."""

    role: Role
    config: dict[str, Any]
    """As its file has it."""
    run_dir: str | None
    secret: str | None = None
    """None leaves it to the environment, and "" is none."""
    cores: list[int] = []
    sys_path: list[str] = []
    objects: dict[str, bytes] = {}
    """Those of the config that came from Python, pickled, by their dotted keys."""
    env_spec: bytes | None = None

    @classmethod
    def of(cls, role: Role, config: Config, secret: str | None) -> Self:
        run_dir = str(config.run_dir) if config.run_dir else None
        return cls(role=role, config=_names_only(table_of(config)), run_dir=run_dir, secret=secret)

    def read_config(self) -> Config:
        table = copy.deepcopy(self.config)
        for key, pickled in self.objects.items():
            *parents, last = key.split(".")
            inner = functools.reduce(operator.getitem, parents, table)
            inner[last] = from_pickle(inner[last], pickled)
        config = config_from(table)
        if config.env.id:
            carry(config.env.id, self.env_spec)
        config.run_dir = Path(self.run_dir) if self.run_dir else None
        return config


def _names_only(table: dict[str, Any]) -> dict[str, Any]:
    return map_leaves(lambda leaf: str(leaf) if isinstance(leaf, Given) else leaf, table)


def to_line(record: msgspec.Struct) -> str:
    """Python's own JSON, which keeps infinity, and file names that are not Unicode."""
    return json.dumps(msgspec.to_builtins(record)) + "\n"


def from_line(line: str | bytes, kind: Any) -> Any:
    return msgspec.convert(json.loads(line), kind)
