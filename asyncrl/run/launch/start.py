"""What every way of starting a run shares: its options, its checks and its folder."""

import asyncio
import contextlib
import dataclasses
import os
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from asyncrl.config.loading import check_environment, config_from, table_of
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError
from asyncrl.monitoring.prometheus import check_free
from asyncrl.run.folder import claimed, new_folder

PathLike = str | os.PathLike[str]


class Watcher:
    """Hears what a run does. This one passes on the children's standard error, and no more."""

    def event(self, name: str, value: Any) -> None:
        pass

    def echo(self, line: str) -> None:
        print(line, file=sys.stderr)


@dataclasses.dataclass
class Start:
    config: Config
    out: PathLike | None
    resume: bool
    init_from: PathLike | None
    stop: asyncio.Future[str]
    """Its result is why the run should stop."""
    watcher: Watcher
    metrics: str | None = None


def worker_counts(config: Config) -> dict[str, int]:
    if not config.rollout.workers:
        raise ConfigError("train needs rollout.workers of 1 or more; `asyncrl serve` needs none")
    return {"play": config.rollout.workers, **config.rollout.roles}


@contextlib.asynccontextmanager
async def prepared(start: Start) -> AsyncIterator[tuple[Config, dict[str, Any]]]:
    """Check all that can be checked before a process starts, and claim the run's folder.

    Yields the config, and the options for `host_run`.
    """
    given = start.config.run_dir if start.out is None else Path(start.out).expanduser()
    config = config_from(table_of(start.config))  # It may have been changed since it was loaded.
    check_environment(config)
    if start.metrics:
        check_free(start.metrics)
    initial = None if start.init_from is None else Path(start.init_from).expanduser().absolute()
    if initial and not initial.exists():
        raise ConfigError(f"cannot start from {initial}: there is no such file or folder")
    folder = (given or new_folder(config)).absolute()
    async with claimed(folder, config, start.resume, discard=given is None):
        start.watcher.event("folder", str(folder))
        options = {"init_from": str(initial) if initial else None, "metrics": start.metrics}
        yield dataclasses.replace(config, run_dir=folder), options
