"""Bringing the user's code and data to the nodes of a Ray cluster.

They are gathered in one folder, which travels in Ray's `runtime_env`. Each file keeps its whole
path inside it, so relative paths between the user's folders still hold. Given those folders
themselves, Ray would leave behind whatever git ignores, as it often does data.

The folder is one of the `py_modules`. A `working_dir` would clash with that of `ray job submit`,
and Ray deletes it under running processes when another node starts on the same machine.
"""

import collections
import contextlib
import filecmp
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path

from asyncrl.config.loading import RUN_HEADING, imports_of, table_of
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError
from asyncrl.run.folder import CONFIG, LOCK

_Ignored = dict[Path, Callable[[str], bool]]
"""For each folder with a `.rayignore`, whether it names a relative path."""

_MOST_BYTES = 400 << 20  # Ray takes 512 MiB at most, in one message.
_BYTES_PER_NAME = 4096  # as on a disk. This also ends the walk of countless empty files.
_COPIES = "asyncrl-files"  # Ray puts its parent on `sys.path`, so it must not be importable.
_IGNORE = ".rayignore"


@dataclass(frozen=True)
class UserFiles:
    """What a node must know of the user's machine. All paths are that machine's."""

    cwd: Path
    import_paths: list[str]
    folders: dict[Path, dict[Path, os.stat_result]] = field(default_factory=dict)
    """What travels from each folder. None of these folders lies inside another."""


def user_files(config: Config, travel: bool) -> UserFiles:
    """Nothing travels if the config names only installed code."""
    files = UserFiles(Path.cwd(), config.import_paths)
    if not (travel and _names_own_code(config)):
        return files
    folders = {Path(folder) for folder in config.import_paths}
    if not _is_run(files.cwd):
        folders.add(files.cwd)
    total = 0
    for folder in sorted(filter(Path.is_dir, folders)):
        # An inner folder is walked too, since the walk of the outer one may have left it out.
        outer = next((one for one in files.folders if folder.is_relative_to(one)), folder)
        found = files.folders.setdefault(outer, {})
        with _reading():
            for path in _walk(folder, {}, frozenset()):
                if path not in found:
                    found[path] = path.stat()
                    total += _bytes_of(found[path])
                if total > _MOST_BYTES:
                    raise _too_large(files)
    return files


def gather(files: UserFiles, scratch: Path) -> Path:
    """Copy all that travels into one new folder under `scratch`."""
    with _reading():
        for found in files.folders.values():
            for path, status in found.items():
                copy = _copy_in(scratch, path)
                str(path).encode()  # Ray's zip file takes only names in UTF-8.
                if stat.S_ISDIR(status.st_mode):
                    copy.mkdir(parents=True, exist_ok=True)
                else:
                    shutil.copy(path, copy)
    # Otherwise a node would reuse its copy from an earlier run, which may have written in it.
    (scratch / _COPIES / uuid.uuid4().hex).touch()
    return scratch / _COPIES


def adopt(files: UserFiles) -> dict[Path, Path]:
    """Give this process, on a node, the user's import paths and working directory.

    A node that has all of a folder's files uses its own folder, and so can write in it. Otherwise
    it uses Ray's copy. Returns the copies in use, by their originals.
    """
    copies = {}
    for found in files.folders.values():
        unpacked = next(Path(path) for path in sys.path if os.path.isdir(Path(path, _COPIES)))
        if all(_is_here(path, found[path], _copy_in(unpacked, path)) for path in found):
            continue
        for path, status in found.items():
            copy = copies[path] = _copy_in(unpacked, path)
            if stat.S_ISDIR(status.st_mode):
                _link_the_rest(path, copy)
            elif status.st_mode & stat.S_IXUSR:
                copy.chmod(status.st_mode)  # Ray 2.49 unpacks a program as a plain file.
    if str(files.cwd) in sys.path:  # Ray puts it first, where a random.py would hide Python's own.
        sys.path.remove(str(files.cwd))
    sys.path += [path for path in files.import_paths if path not in sys.path]
    sys.path[:] = [str(copies.get(Path(path), path)) for path in sys.path]
    with contextlib.suppress(OSError):  # If it did not travel, this node may not have it.
        os.chdir(copies.get(files.cwd, files.cwd))
    return copies


def _names_own_code(config: Config) -> bool:
    names = imports_of(table_of(config))
    modules = {name.partition(":")[0].partition(".")[0] for name in names} - {"asyncrl"}
    return config.agent.endswith(".py") or any(
        PathFinder.find_spec(module, config.import_paths) for module in modules
    )


def _walk(folder: Path, ignored: _Ignored, above: frozenset[Path]) -> Iterator[Path]:
    """The folder, and all in it that travels. `ignored` has the patterns of the folders above."""
    if folder.resolve() in above:  # A link leads in a circle.
        return
    yield folder
    if (folder / _IGNORE).is_file():
        ignored = ignored | {folder: _read_ignored(folder / _IGNORE)}
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or _is_ignored(path, ignored):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not _is_generated(path):
            yield from _walk(path, ignored, above | {folder.resolve()})


def _read_ignored(file: Path) -> Callable[[str], bool]:
    from pathspec import GitIgnoreSpec, PathSpec  # A node, which never reads one, may lack it.

    lines = os.fsdecode(file.read_bytes()).splitlines()
    try:
        files = GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise ConfigError(f"{file}: {error}") from None
    folders = PathSpec.from_lines("gitignore", lines)  # GitIgnoreSpec misses the line `!*/`.
    return lambda path: (folders if path.endswith("/") else files).match_file(path)


def _is_ignored(path: Path, ignored: _Ignored) -> bool:
    slash = "/" if path.is_dir() else ""
    return any(matches(f"{path.relative_to(folder)}{slash}") for folder, matches in ignored.items())


def _is_generated(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    return folder.name in ("__pycache__", "node_modules") or is_environment or _is_run(folder)


def _is_run(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        if (folder / CONFIG).read_bytes().startswith(RUN_HEADING.encode()):
            return True
    return (folder / LOCK).exists()  # A run that is starting may have no config yet.


def _bytes_of(status: os.stat_result) -> int:
    return max(status.st_size, _BYTES_PER_NAME)


def _too_large(files: UserFiles) -> ConfigError:
    sizes: collections.Counter[Path] = collections.Counter()
    for folder, found in files.folders.items():
        for path, status in found.items():
            sizes[folder.joinpath(*path.relative_to(folder).parts[:1])] += _bytes_of(status)
    ((largest, size),) = sizes.most_common(1)
    return ConfigError(
        f"your files are too large to send to the Ray cluster: the limit is {_MOST_BYTES >> 20} "
        f"MiB, and {largest} has at least {size >> 20} MiB. Name what need not travel in "
        f"{largest.parent / _IGNORE}, or run the command in a folder that has only your project."
    )


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"cannot send your files to the Ray cluster: {error}. "
            f"If that file need not travel, name it in a {_IGNORE}."
        ) from None
    except UnicodeEncodeError as error:
        raise ConfigError(
            f"cannot send {error.object!r} to the Ray cluster, since its "
            f"name is not UTF-8. Rename it, or name it in a {_IGNORE}."
        ) from None


def _copy_in(unpacked: Path, path: Path) -> Path:
    return unpacked / _COPIES / path.relative_to(path.anchor)


def _link_the_rest(folder: Path, copy: Path) -> None:
    """Let the copy show what only this node's own folder has, such as data too large to travel."""
    with contextlib.suppress(OSError):  # The node may have no such folder.
        for path in folder.iterdir():
            with contextlib.suppress(FileExistsError):
                (copy / path.name).symlink_to(path)


def _is_here(path: Path, sent: os.stat_result, copy: Path) -> bool:
    try:
        here = path.stat()
        # On a shared disk it is the very same file, even if it has changed since, as a log does.
        if here.st_ino == sent.st_ino and here.st_mtime >= sent.st_mtime:
            return True
        return path.is_dir() if copy.is_dir() else filecmp.cmp(path, copy, shallow=False)
    except OSError:
        return False
