"""The lower bounds in pyproject.toml. As a program, it prints them as pip constraints."""

import re
import tomllib
from pathlib import Path

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
_BOUNDED = re.compile(r"(?P<name>[\w.-]+)[^;]*>=\s*(?P<version>[\w.]+)")


def lower_bounds() -> dict[str, str]:
    """By package, for the dependencies and every extra."""
    project = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]
    bounds = {}
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in group:
            if bounded := _BOUNDED.match(requirement):
                bounds[bounded["name"]] = bounded["version"]
    return bounds


if __name__ == "__main__":
    for name, version in lower_bounds().items():
        print(f"{name}=={version}")
