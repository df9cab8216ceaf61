"""A folder of checkpoints: adding one, finding the newest whole one, and pruning.

Each checkpoint is a numbered folder under `checkpoints/`. It is written as `.partial` and then
renamed, so a crash leaves it whole or absent. Reading goes from the newest to the oldest, and
passes over those that are damaged.
"""

import contextlib
import os
import shutil
from pathlib import Path

import safetensors

from asyncrl.checkpoints.format import (
    MANIFEST,
    Checkpoint,
    NewerFormat,
    read_checkpoint,
    read_manifest,
    write_checkpoint,
)
from asyncrl.errors import CheckpointError
from asyncrl.files import sync
from asyncrl.log import log

BEST = "best"
"""The name of a run's best checkpoint, and of the folder for those that evaluations choose."""
KEPT = 3
"""How many recent checkpoints stay, by default."""


def load_checkpoint(path: str | os.PathLike[str], *, name: str | None = None) -> Checkpoint:
    """Read a checkpoint, or the newest whole one (of that `name`) in a run or a directory."""
    path = Path(path).expanduser()
    if (path / MANIFEST).exists() or (path.parent.name == "checkpoints" and path.is_dir()):
        return read_checkpoint(path)
    if name == BEST and _entries(path / BEST):
        path /= BEST
    found = newest_checkpoint(path.parent if path.name == "checkpoints" else path, name)
    if found is None:
        named = "" if name is None else f" named {name!r}"
        fix = "; a run has one once it has a score, and until then only its last weights"
        raise CheckpointError(
            f"there is no checkpoint{named} in {path}{fix if name == BEST else ''}"
        )
    return found


def newest_checkpoint(directory: Path, name: str | None = None) -> Checkpoint | None:
    """The newest whole checkpoint, or None if there never was one. Damaged ones get a warning."""
    while True:
        entries = _entries(directory)
        damage = []
        for entry in reversed(entries):
            try:
                if name is not None and read_manifest(entry).name != name:
                    continue
                checkpoint = read_checkpoint(entry)
            except NewerFormat:
                raise
            except CheckpointError as error:
                damage.append(str(error))
            else:
                for cause in damage:
                    log.warning("skipped a damaged checkpoint", cause=cause, using=str(entry))
                return checkpoint
        if not damage:
            return None
        if entries == _entries(directory):  # Otherwise a live server pruned them as we read.
            raise CheckpointError(
                f"every checkpoint in {directory} is damaged: {'; '.join(damage)}"
            )


def add_checkpoint(directory: Path, checkpoint: Checkpoint, keep: int = KEPT) -> Path:
    """Write a new entry, whole or not at all. The caller holds the directory's lock."""
    entries = _entries(directory)
    number = int(entries[-1].name) + 1 if entries else 1
    target = directory / "checkpoints" / f"{number:06}"
    partial = directory / ".partial"
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write_checkpoint(checkpoint, partial)
        target.parent.mkdir(exist_ok=True)
        partial.rename(target)
        sync(target.parent)
        sync(directory)
    except (OSError, safetensors.SafetensorError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        last = f"the last one is {entries[-1]}" if entries else "there is no earlier one"
        raise CheckpointError(f"cannot write the checkpoint {target}: {error}; {last}") from None
    with contextlib.suppress(OSError):
        for entry in _superseded([*entries, target], keep):
            entry.rename(partial)  # so that a crash leaves no half-deleted entry
            shutil.rmtree(partial)
    return target


def _entries(directory: Path) -> list[Path]:
    entries = [path for path in (directory / "checkpoints").glob("*") if path.name.isdecimal()]
    return sorted(entries, key=lambda path: int(path.name))


def _superseded(entries: list[Path], keep: int) -> list[Path]:
    """The checkpoints to delete: all but the last `keep` and the newest of each name.

    Any that cannot be read are left alone.
    """
    names = {}
    for entry in entries:
        with contextlib.suppress(CheckpointError):
            names[entry] = read_manifest(entry).name
    named = {name: entry for entry, name in names.items() if name is not None}
    return [entry for entry in list(names)[:-keep] if entry not in named.values()]
