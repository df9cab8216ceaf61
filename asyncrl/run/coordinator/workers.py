"""A run's workers: who they are, where their time goes, and telling them that the run is over."""

import asyncio
import contextlib
import dataclasses
from collections import defaultdict
from pathlib import Path

from asyncrl.checkpoints.counter import DurableCounter
from asyncrl.reports import WorkerReport, WorkerSeconds
from asyncrl.server.server import Server

_REPORTS_A_SECOND = 400  # from all of them, so that many do not swamp the server
_LEAVE_SECONDS = 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerSigns:
    reports: int = 0
    stuck_actors: str = ""
    stuck_evaluation: str = ""


class Workers:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._signs: dict[str, WorkerSigns] = {}
        """Each worker's signs of life, by session."""
        self._seconds: defaultdict[str, WorkerSeconds] = defaultdict(WorkerSeconds)
        self._actor_ids = DurableCounter()
        self._next_actor = 0
        self._ended = asyncio.Event()
        self._listeners: set[str] = set()
        """The sessions that wait for the run's end: workers and replicas."""

    def start(self, folder: Path) -> None:
        """Continue after the actor ids that earlier starts of the run have used."""
        self._actor_ids = DurableCounter(folder, "actors", block=0)

    def save_ids_again(self, folder: Path) -> None:
        """Write the counter of actor ids again, into a folder that has lost it."""
        self.start(folder)
        self.take_ids(0)

    def take_ids(self, actors: int) -> int:
        """Reserve a range of unused actor ids, and return the first."""
        first = self._actor_ids.take(after=self._next_actor - 1, count=actors)
        self._next_actor = first + actors
        return first

    def add_report(self, session: str, report: WorkerReport, seconds: WorkerSeconds) -> None:
        self._signs[session] = WorkerSigns(
            reports=self._signs.get(session, WorkerSigns()).reports + 1,
            stuck_actors=report.stuck_actors,
            stuck_evaluation=report.stuck_evaluation,
        )
        self._seconds[report.role] += seconds

    def report_seconds(self) -> float:
        return len(self._signs) / _REPORTS_A_SECOND

    def connected(self) -> dict[str, WorkerSigns]:
        for session in list(self._signs):
            if not self._server.session(session).is_connected():
                del self._signs[session]
        return dict(self._signs)

    def seconds_by_role(self) -> dict[str, WorkerSeconds]:
        return dict(self._seconds)

    async def await_end(self, session: str) -> None:
        self._listeners.add(session)
        await self._ended.wait()

    async def end(self) -> None:
        """Tell the workers that the run is over, and wait until they have left.

        When a server closes, ZeroMQ drops what its clients have not read, so a busy worker would
        miss it.
        """
        self._ended.set()
        handles = map(self._server.session, self._signs.keys() | self._listeners)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LEAVE_SECONDS):
                for handle in handles:
                    await handle.wait_disconnected()
