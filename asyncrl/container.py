"""How much of the machine this process may use, within the limits of its container or its job."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_memory(root: Path = _CGROUPS, listing: Path = _OWN_CGROUPS) -> int:
    """In bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroups_of("memory", root, listing):
        for name in ("memory.max", "memory.limit_in_bytes"):  # in versions 2 and 1
            with contextlib.suppress(OSError, ValueError):  # Without a limit, it says "max".
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _cgroups_of(controller: str, root: Path, listing: Path) -> Iterator[Path]:
    """The folders of this process's group and of those above it. Each may set a limit."""
    with contextlib.suppress(OSError):
        for line in listing.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(group.lstrip("/"))
                yield from (root / controllers / one for one in (own, *own.parents))
