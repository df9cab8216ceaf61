"""Finding a run's code after the project's folder has been renamed, or moved to another machine.

A run records whole paths. If some are gone, a folder above them has moved, and is now one of the
folders that hold the run, or the current one. The move that finds the most of the code is taken.
"""

import stat
from pathlib import Path
from typing import Any


def follow_moved_code(table: dict[str, Any], imports: list[str], run: Path) -> None:
    """Mend the table's `agent` and `import_paths` in place. `imports` is the code that it names."""
    if not isinstance(recorded := table.get("import_paths"), list):
        return
    folders = [Path(str(path)) for path in recorded]
    gone = [folder for folder in folders if folder.is_absolute() and not folder.exists()]
    if not gone:
        return
    # Anyone may put a module into a folder such as /tmp.
    homes = [one for one in run.parents if not one.stat().st_mode & stat.S_IWOTH] + [Path.cwd()]
    modules = {Path(str(name)).name.split(":")[0].split(".")[0] for name in imports}

    def moved(path: Path, old: Path, new: Path) -> Path:
        has_moved = path.is_relative_to(old) and not path.exists()
        return new / path.relative_to(old) if has_moved else path

    def found_after(move: tuple[Path, Path]) -> tuple[int, int]:
        places = [moved(folder, *move) for folder in folders]
        there = [name for name in modules if any(_has(place, name) for place in places)]
        return len(there), sum(map(Path.exists, places))

    moves = [(old, new) for one in gone for old in [*reversed(one.parents), one] for new in homes]
    best = max(moves, key=found_after)
    if found_after(best)[0] == found_after((run, run))[0]:
        return
    table["import_paths"] = [str(moved(folder, *best)) for folder in folders]
    if str(table.get("agent")).endswith(".py"):
        table["agent"] = str(moved(Path(table["agent"]), *best))


def _has(folder: Path, module: str) -> bool:
    return (folder / module).is_dir() or (folder / f"{module}.py").is_file()
