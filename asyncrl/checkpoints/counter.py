"""Numbers that are never handed out twice, even after a crash."""

import contextlib
from pathlib import Path

from asyncrl.errors import CheckpointError
from asyncrl.files import sync

COUNTERS = "counters"


class DurableCounter:
    """Reserves numbers in blocks, so that few of them cost a write.

    A crash skips the rest of a block. The first unreserved number is stored as the name of an empty
    file, because a rename is atomic and works on a full disk. Without a folder, nothing is
    remembered.
    """

    def __init__(self, folder: Path | None = None, name: str = "", block: int = 1000) -> None:
        self._prefix = None if folder is None else folder / COUNTERS / f"{name}-"
        self._block = block
        self._first = 0
        if self._prefix:
            self._prefix.parent.mkdir(exist_ok=True)
            suffixes = (
                path.name[len(name) + 1 :] for path in self._prefix.parent.glob(f"{name}-*")
            )
            self._first = max((int(text) for text in suffixes if text.isdecimal()), default=0)
            Path(f"{self._prefix}{self._first}").touch()
        self._reserved = self._first
        """The first number that is not reserved, which is the file's name."""
        self._unused = self._first
        """The first number that has not been handed out."""

    def take(self, after: int, count: int = 1) -> int:
        """Take `count` numbers over `after` that no process has used. Returns the first."""
        number = max(after + 1, self._first)
        if number + count > self._reserved:
            self._reserve(number + count + self._block)
        self._unused = max(self._unused, number + count)
        return number

    def close(self) -> None:
        """Give back the rest of the block, so that a clean restart leaves no gap."""
        with contextlib.suppress(CheckpointError):
            self._reserve(self._unused)

    def _reserve(self, limit: int) -> None:
        if self._prefix:
            try:
                Path(f"{self._prefix}{self._reserved}").rename(f"{self._prefix}{limit}")
                sync(self._prefix.parent)
            except OSError as error:
                raise CheckpointError(f"cannot update {self._prefix.parent}: {error}") from None
        self._reserved = limit
