"""Reading text files, writing files that survive a crash, and keeping a folder to one process."""

import asyncio
import fcntl
import io
import json
import os
from pathlib import Path

from asyncrl.errors import ConfigError

_LOCK_ATTEMPTS = 40  # two seconds, for the processes of a run that was just killed to go


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())


def replace_bytes(path: Path, content: bytes) -> None:
    """Replace a file's content atomically: it has all of the old or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    sync(partial)
    partial.replace(path)
    sync(path.parent)


async def lock(folder: Path, name: str) -> int:
    """Make the folder, and lock a file in it until the descriptor closes or the process dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise ConfigError(f"cannot use the folder {folder}: {error.strerror}") from None
    try:
        for _ in range(_LOCK_ATTEMPTS):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                await asyncio.sleep(0.05)
            else:
                return descriptor
        raise ConfigError(f"{folder} is in use by another run or server; stop it, or use another")
    except BaseException:
        os.close(descriptor)
        raise


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def decode_text(data: bytes) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark, and with any line ends."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
