"""Play against earlier versions: the pool on the server, and who plays whom in an episode.

Each key has a *past key*, which serves one of its earlier versions, drawn anew after each update.
The pool itself is files in the run's folder. So it survives a resume, and takes no memory.
"""

import asyncio
import logging
import urllib.parse
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

import asyncrl

RENEW = "renew_past"
SUFFIX = "_past"
_FOLDER = "past"
_MOST_KEPT = 32
_MOST_LOADED = 6
"""A past key gets no new weights while episodes still play this many of its versions."""
_log = logging.getLogger("asyncrl")


def cast_of(
    share: float, key_of: Callable[[Any], str], rng: np.random.Generator
) -> Callable[[list[Any]], Callable[[Any], str] | None]:
    """A `cast` for `Seats`. In this share of the episodes, one agent plays the others' past."""

    def cast(agents: list[Any]) -> Callable[[Any], str] | None:
        if rng.random() >= share:
            return None
        return against_the_past(agents[rng.integers(len(agents))], key_of)

    return cast


def against_the_past(learner: Any, key_of: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda agent: key_of(agent) + ("" if agent == learner else SUFFIX)


def kept_versions(run_dir: Path | None, key: str) -> dict[int, Path]:
    """The files of a key's pool by version, oldest first."""
    paths = _folder_of(run_dir, key).glob("*.safetensors") if run_dir else ()
    return dict(sorted((int(path.stem), path) for path in paths if path.stem.isdecimal()))


def least_needed(versions: list[int]) -> int:
    """The version whose loss leaves the smallest gap. It is never the first or the last."""
    gaps = {versions[n]: versions[n + 1] - versions[n - 1] for n in range(1, len(versions) - 1)}
    return min(gaps, key=gaps.__getitem__)


def _folder_of(run_dir: Path, key: str) -> Path:
    return run_dir / _FOLDER / urllib.parse.quote(key, safe="").replace(".", "%2E")


class Pool:
    """Keeps versions and loads them into the past keys. Without a run's folder, it does nothing."""

    def __init__(self, server: asyncrl.Server, run_dir: Path | None, keys: Collection[str]) -> None:
        self._server = server
        self._run_dir = run_dir
        self._keys = keys

    async def renew(self, keep: bool, draw: float) -> None:
        """Keep the newest weights if asked to, and load those that `draw`, in [0, 1), picks."""
        if self._run_dir is None:
            return
        async with asyncrl.connect(self._server) as client:
            version = max(self._server.versions()[key] for key in self._keys)
            for key in self._keys:
                try:
                    if keep or not kept_versions(self._run_dir, key):
                        await self._keep(client.model(key), version, self._run_dir)
                    await self._load(client.model(key + SUFFIX), key, draw)
                except (asyncrl.CheckpointError, OSError) as error:  # The next update tries again.
                    _log.error("the past opponents stay as they are: %r", str(error))

    async def _keep(self, model: asyncrl.ModelHandle, version: int, run_dir: Path) -> None:
        weights, _ = await model.weights()
        path = _folder_of(run_dir, model.key) / f"{version:06}.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        await asyncio.to_thread(asyncrl.save_weights, weights, path)
        paths = kept_versions(run_dir, model.key)
        while len(paths) > _MOST_KEPT:
            paths.pop(least_needed(list(paths))).unlink()

    async def _load(self, past: asyncrl.ModelHandle, key: str, draw: float) -> None:
        if len(self._server.stats()["keys"][past.key]["versions"]) < _MOST_LOADED:
            paths = list(kept_versions(self._run_dir, key).values())
            path = paths[int(draw * len(paths))]
            await past.publish(await asyncio.to_thread(asyncrl.load_weights, path))
