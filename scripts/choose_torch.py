"""Print the torch for pip to install: `choose_torch.py PREFERRED_VERSION`.

That is the preferred release if this machine has a wheel for it, or else the range that
pyproject.toml allows, of which pip takes the newest. It asks pip what there is, and does not try
one install after another, so that a broken download never leads to a different torch.
"""

import importlib.metadata
import platform
import re
import subprocess
import sys

from lower_bounds import lower_bounds

ADVICE = """\
On an Intel Mac, torch's wheels end at 2.2.2; take a newer build from conda-forge.
On Apple silicon, remove .venv and name an arm64 Python: make demo PYTHON=/path/to/python3
A machine that only runs workers needs no torch: pip install ./deploy/without_torch
docs/install.md has the steps."""


def release(version: str) -> tuple[int, ...]:
    """The leading numbers: 2.13.0+cpu is (2, 13, 0)."""
    numbers = re.split(r"[^\d.]", version)[0]
    return tuple(int(number) for number in numbers.split(".") if number)


def this_machine() -> str:
    macos = platform.mac_ver()[0]
    system = f"macOS {macos}" if macos else platform.system()
    return f"Python {platform.python_version()} on {system} ({platform.machine()})"


def is_installed(version: str) -> bool:
    try:
        return release(importlib.metadata.version("torch")) == release(version)
    except importlib.metadata.PackageNotFoundError:
        return False


def versions_with_wheels() -> list[str]:
    command = [sys.executable, "-m", "pip", "index", "versions", "--only-binary=:all:", "torch"]
    answer = subprocess.run(command, capture_output=True, text=True)
    listed = re.search(r"^Available versions: (.+)$", answer.stdout, re.MULTILINE)
    if not listed:
        # pip ends in the same way whether the index has no wheel or cannot be reached.
        sys.exit(
            f"{answer.stderr}error: pip finds no torch for {this_machine()}.\n"
            "If it could not reach the index, try again. If this Python is newer than torch, "
            f"remove .venv and name an older one with PYTHON=.\n{ADVICE}"
        )
    return listed[1].split(", ")


def choose(preferred: str) -> str:
    if is_installed(preferred):
        return f"torch=={preferred}"
    versions = versions_with_wheels()
    if release(preferred) in map(release, versions):
        return f"torch=={preferred}"
    oldest = lower_bounds()["torch"]
    newest = max(versions, key=release)
    if release(newest) < release(oldest):
        sys.exit(
            f"error: asyncrl needs torch {oldest} or newer, and the newest for {this_machine()} "
            f"is {newest}.\n{ADVICE}"
        )
    print(
        f"torch {preferred} has no wheel for {this_machine()}. The newest that has is {newest}.",
        file=sys.stderr,
    )
    return f"torch>={oldest}"


if __name__ == "__main__":
    print(choose(sys.argv[1]))
