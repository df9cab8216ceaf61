"""A run's folder: claiming it, and its config, metrics and summary."""

import contextlib
import itertools
import json
import math
import os
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any

from asyncrl.adapters.files import lock, replace_text
from asyncrl.adapters.log import log
from asyncrl.protocol.errors import ConfigError
from asyncrl.rollout.config import Config
from asyncrl.run.loading import load_config, text_of

FORMAT = 1
CONFIG, METRICS, SUMMARY = "config.toml", "metrics.jsonl", "summary.json"
_HEADING = "# asyncrl run, format "


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in (CONFIG, METRICS, SUMMARY, "checkpoints"))


def run_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """The config of an existing run."""
    if not (folder / CONFIG).is_file():
        raise ConfigError(f"{folder} is not a run: it has no {CONFIG}")
    heading = (folder / CONFIG).read_bytes().partition(b"\n")[0].decode(errors="replace")
    if heading.startswith(_HEADING) and heading[len(_HEADING) :].strip() != str(FORMAT):
        raise ConfigError(f"{folder} was written by a newer asyncrl ({heading[2:]}); upgrade it")
    config = load_config(folder / CONFIG, overrides)
    config.run_dir = folder.absolute()
    return config


def new_folder(config: Config) -> Path:
    """Make runs/AGENT-TIME, with a number added if another run has taken that."""
    stem = f"{Path(config.agent).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise ConfigError(f"cannot make {folder}: {error.strerror}; use --out") from None
        return folder
    raise AssertionError


@contextlib.asynccontextmanager
async def claimed(folder: Path, config: Config, resume: bool) -> AsyncIterator[None]:
    """Keep other runs out of the folder, and write the config into it."""
    text = f"{_HEADING}{FORMAT}\n{text_of(config)}"
    descriptor = await lock(folder, ".run.lock")
    try:
        fresh = not holds_run(folder)
        if not fresh and not resume:
            raise ConfigError(f"{folder} holds a run already; use --resume, or another --out")
        try:
            replace_text(folder / CONFIG, text)
        except OSError as error:
            raise ConfigError(f"cannot write {folder / CONFIG}: {error.strerror}") from None
        try:
            yield
        finally:
            if fresh and not (folder / METRICS).exists() and not (folder / "checkpoints").exists():
                (folder / CONFIG).unlink(missing_ok=True)  # Nothing ran, so the name is free again.
    finally:
        os.close(descriptor)


def to_json(figures: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they become null."""
    finite = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in figures.items()
    }
    return json.dumps(finite, indent=indent)


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    replace_text(folder / SUMMARY, to_json(summary, indent=2) + "\n")


class MetricsFile:
    """Appends whole lines. A line cut by a crash or a full disk is removed before the next."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / METRICS
        self._whole = False
        self._complained = False

    def write(self, figures: Mapping[str, Any]) -> None:
        try:
            if not self._whole and self._path.exists():
                os.truncate(self._path, self._path.read_bytes().rfind(b"\n") + 1)
            self._whole = False
            with self._path.open("a", encoding="ascii") as file:
                file.write(to_json(figures) + "\n")
            self._whole = True
        except OSError as error:
            if not self._complained:
                log.error("cannot write the metrics", cause=str(error))
            self._complained = True
