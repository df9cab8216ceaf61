"""Taking a run's checkpoints.

A checkpoint holds the learner's last commit, so it does not need the learner to be alive. When a
checkpoint is due, the coordinator asks for a fresh commit in its answer to the learner's next
report, and waits a few seconds for it.
"""

import asyncio
import contextlib
import time
from typing import NoReturn

from asyncrl import names
from asyncrl.client.client import Client
from asyncrl.concurrency.serial import is_serial
from asyncrl.config.schema import Config
from asyncrl.errors import CheckpointError
from asyncrl.log import log
from asyncrl.nests.nest import Nest
from asyncrl.run.claim import Claim
from asyncrl.run.coordinator.learners import Learners
from asyncrl.run.coordinator.progress import Progress
from asyncrl.server.server import Server

_LEAST_SECONDS = 0.1  # from the end of one to the next, so that the server does more than save
_SERIAL_TICK = 0.005  # five turns of a serial loop, which may take any time
_COMMIT_SECONDS = 5.0


class CheckpointSchedule:
    """When a checkpoint is due, and its name.

    With `names_best`, the training return picks "best".
    """

    def __init__(self, every_seconds: float, names_best: bool, progress: Progress) -> None:
        self._every_seconds = every_seconds
        self._names_best = names_best
        self._progress = progress
        self._last = 0.0
        self._former_best: float | None = None

    def start(self, now: float) -> None:
        self._last = now

    def seconds_left(self, now: float) -> float:
        return self._last + self._every_seconds - now

    def begin(self, now: float) -> str | None:
        """Note that a checkpoint is being taken, and return its name."""
        self._last = now
        score = self._progress.mean_return
        self._former_best = self._progress.best_return
        is_better = score is not None and (self._former_best is None or score > self._former_best)
        if not (self._names_best and is_better):
            return None
        self._progress.best_return = score
        return "best"

    def fail(self) -> None:
        """Note that the last checkpoint was not written, so it cannot be the best."""
        self._progress.best_return = self._former_best


class Checkpoints:
    """Takes checkpoints on schedule. The schedule is in real time, even in a serial run."""

    def __init__(
        self, server: Server, client: Client, config: Config, claim: Claim, progress: Progress
    ) -> None:
        self.is_waiting = False
        """Whether a checkpoint is waiting for a commit."""
        every_seconds = config.checkpoint.every_seconds
        self._schedule = CheckpointSchedule(every_seconds, not config.eval.every_steps, progress)
        self._commit_seconds = min(every_seconds, _COMMIT_SECONDS)
        self._server = server
        self._client = client
        self._claim = claim
        self._progress = progress
        self._saved_updates = 0
        self._seen: list[tuple[int, dict[str, int]]] = []
        """The count of updates and the newest versions, at each of the last three checkpoints."""
        server.before_checkpoint(self._add_progress)

    def start(self) -> None:
        self._schedule.start(time.monotonic())

    async def take(self) -> None:
        updates = self._progress.updates
        try:
            await self._server.checkpoint(self._schedule.begin(time.monotonic()))
        except CheckpointError:
            self._schedule.fail()
            raise
        if self._saved_updates < updates and not is_serial():
            log.warning(
                "the checkpoint has the learner's last whole state, and not its latest",
                saved_updates=self._saved_updates,
                updates=updates,
            )

    async def keep_taking(self, learners: Learners, first_step: asyncio.Event) -> NoReturn:
        await first_step.wait()
        while True:
            await self._until_due()
            # Asking after the learner sends messages, which would change a serial run's order.
            if not is_serial() and learners.has_one():
                await self._wait_for_commit()
            self._warn_if_it_never_reports()
            try:
                await self.take()
            except CheckpointError as error:
                log.error("the run goes on without this checkpoint", cause=str(error))

    async def _until_due(self) -> None:
        # In a serial run, the timers must be the same whenever checkpoints come.
        await asyncio.sleep(_SERIAL_TICK if is_serial() else _LEAST_SECONDS)
        while (left := self._schedule.seconds_left(time.monotonic())) > 0:
            await asyncio.sleep(_SERIAL_TICK if is_serial() else left)

    async def _wait_for_commit(self) -> None:
        self.is_waiting = True
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._commit_seconds):
                    await self._client.store.wait(names.COMMITTED, at_least=self._progress.updates)
        finally:
            self.is_waiting = False

    def _warn_if_it_never_reports(self) -> None:
        self._seen = [*self._seen[-2:], (self._progress.updates, self._server.versions())]
        match self._seen:
            case [(before, first), (_, second), (now, third)] if before == now:
                if first != second != third:
                    log.warning(
                        "weights are published, but learn does not call learner.report; "
                        "checkpoints keep what it had at its last report"
                    )
                    self._seen = []

    def _add_progress(self, store: dict[str, Nest]) -> None:
        """Add the run's counters.

        The server calls this for every checkpoint, whoever asked for it.
        """
        if not self._claim.is_whole():
            raise CheckpointError(f"{self._claim.folder} is no longer this run's folder")
        try:
            self._claim.adopt_config()
        except OSError as error:
            raise CheckpointError(f"cannot write in {self._claim.folder}: {error}") from None
        self._saved_updates = store.pop(names.COMMITTED, self._progress.updates)
        store[names.PROGRESS] = self._progress.saved() | {"updates": self._saved_updates}
