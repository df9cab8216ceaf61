"""Gives this project the metadata of the main pyproject.toml, less the dependency on torch."""

import tomllib
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement


class WithoutTorch(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        pyproject = Path(self.root).parents[1] / "pyproject.toml"
        project = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]
        for field in metadata["dynamic"]:
            metadata[field] = project[field]
        metadata["version"] += "+without.torch"
        metadata["dependencies"] = [
            text for text in project["dependencies"] if Requirement(text).name != "torch"
        ]
