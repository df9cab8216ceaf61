"""The champions: each version of the key `best`, as a file in the run's folder.

They are files, and not part of the store, so that neither the server's memory nor each checkpoint
grows with their number. The learner says when to save a champion, and when to load one as the
rival.
"""

import asyncio
import logging
from pathlib import Path

import asyncrl
from asyncrl.agents.selfplay.settings import RIVAL

KEEP_CHAMPION, SEAT_RIVAL = "keep_champion", "seat_rival"
_FOLDER = "champions"
_log = logging.getLogger("asyncrl")


class League:
    """Saves and loads champions for the learner. Without a run's folder, it does nothing."""

    def __init__(self, server: asyncrl.Server, run_dir: Path | None) -> None:
        self._server = server
        self._run_dir = run_dir

    def expose(self) -> None:
        self._server.expose(KEEP_CHAMPION, self._keep_champion)
        self._server.expose(SEAT_RIVAL, self._seat_rival)

    async def _keep_champion(self) -> None:
        if self._run_dir is None or self._server.versions()["best"] in champions_in(self._run_dir):
            return
        async with asyncrl.connect(self._server) as client:
            weights, version = await client.model("best").weights()
        path = self._run_dir / _FOLDER / f"{version:06}.safetensors"
        try:
            await asyncio.to_thread(asyncrl.save_weights, weights, path)
        except asyncrl.CheckpointError as error:  # The next arena tries again.
            _log.error("a champion is not kept: %r", str(error))

    async def _seat_rival(self, draw: float) -> None:
        """Load an earlier champion into the key `rival`. `draw`, in [0, 1), picks which."""
        if not (paths := list(champions_in(self._run_dir).values())):
            return
        earlier = paths[:-1] or paths
        path = earlier[int(draw * len(earlier))]
        try:
            weights = await asyncio.to_thread(asyncrl.load_weights, path)
        except asyncrl.CheckpointError as error:
            _log.warning("the rival stays as it is: %r", str(error))
            return
        async with asyncrl.connect(self._server) as client:
            await client.model(RIVAL).publish(weights)


def champions_in(run_dir: Path | None) -> dict[int, Path]:
    """The champions' files by version, oldest first."""
    paths = (run_dir / _FOLDER).glob("*.safetensors") if run_dir else ()
    return dict(sorted((int(path.stem), path) for path in paths if path.stem.isdecimal()))
