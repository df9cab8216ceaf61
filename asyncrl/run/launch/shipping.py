"""Carrying the user's modules to a node that does not have them.

What travels is the Python source of the agent's file, and of each module or package in the config's
`import_paths` that the run has imported, or that an import statement in any of these names. Other
code counts as installed. A node that has the same text at the same path uses its own, so that data
files beside the code go on working on a shared file system.
"""

import ast
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from asyncrl.config.loading import imports_of, table_of
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError

_ASIDE = "not-importable"  # for an agent's file whose name another module has, such as random.py


@dataclass(frozen=True)
class Source:
    original: Path
    copy: Path
    """Relative to the folder of copies."""
    text: bytes


Module = list[Source]
"""A top-level module's file, or all those of a package."""


def users_modules(config: Config) -> list[Module]:
    """The agent must have been loaded, which puts `import_paths` on `sys.path`."""
    named = imports_of(table_of(config))
    if not named:
        return []
    folders = {Path(folder).resolve() for folder in config.import_paths}
    # What is loaded includes modules named in strings, as by Gymnasium's `entry_point`.
    waiting = {_top(name) for name in [*named, *sys.modules]}
    seen = {"asyncrl", "__main__"}
    modules: list[Module] = []
    agent = Path(config.agent)
    if agent.suffix == ".py":
        importable = agent in _places(agent.stem)
        copy = Path(agent.name) if importable else Path(_ASIDE, agent.name)
        modules.append([_read(agent, copy)])
        waiting.update(_imported_by(modules[0]))
        if importable:
            seen.add(agent.stem)
    while waiting := waiting - seen:
        name = waiting.pop()
        seen.add(name)
        places = [place for place in _places(name) if place.parent.resolve() in folders]
        module = [source for place in places for source in _sources(place)]
        if module:
            modules.append(module)
            waiting.update(_imported_by(module))
    return modules


def unpack(modules: Iterable[Module], folder: Path) -> dict[str, str]:
    """Write the modules that this machine lacks. Returns the path of each copy, by its original."""
    copies = {}
    for module in modules:
        if all(map(_is_here, module)):
            continue
        for source in module:
            copy = folder / source.copy
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(source.text)
            copies[str(source.original)] = str(copy)
    return copies


def _is_here(source: Source) -> bool:
    try:
        return source.original.read_bytes() == source.text
    except OSError:
        return False


def _top(name: str) -> str:
    """The top-level module: `games` for `games.maze:make`."""
    return name.partition(":")[0].partition(".")[0]


def _places(name: str) -> list[Path]:
    """The file or the folders that `import name` would use. Nothing is imported."""
    try:
        spec = importlib.util.find_spec(name) if name.isidentifier() else None
    except (ImportError, ValueError):  # A module that was made by hand has no spec.
        return []
    if spec is None:
        return []
    places = map(Path, spec.submodule_search_locations or [spec.origin or ""])
    # A file may have been loaded under a name that is not its own.
    return [place for place in places if place.name in (name, f"{name}.py")]


def _sources(place: Path) -> Iterator[Source]:
    if place.is_file():
        yield _read(place, Path(place.name))
    for folder, inner, names in os.walk(place, followlinks=True):
        inner[:] = filter(str.isidentifier, inner)
        for path in (Path(folder, name) for name in names):
            if path.suffix == ".py" and path.is_file():
                yield _read(path, path.relative_to(place.parent))


def _read(path: Path, copy: Path) -> Source:
    try:
        return Source(path, copy, path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path} to send it to the nodes: {error.strerror}") from None


def _imported_by(module: Module) -> Iterator[str]:
    """Imports inside functions count too: a learner's are not run on this machine."""
    for source in module:
        try:
            tree = ast.parse(source.text)
        except (SyntaxError, ValueError):  # If the run imports the file, it will say so.
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (_top(alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield _top(node.module)
