"""Which learner a run has.

Only one learner may publish. Each learner that joins gets a new token. The server then refuses the
reports, publishes and commits of the learner that was replaced.
"""

import asyncio
import math

from asyncrl import names
from asyncrl.concurrency import clocks
from asyncrl.concurrency.tasks import running
from asyncrl.log import log
from asyncrl.reports import REPLACED
from asyncrl.run.coordinator.stopping import Stopping
from asyncrl.server.server import Server
from asyncrl.server.session_handle import SessionHandle

_COMMIT_EVERY_SECONDS = 1.0  # at most
_COMMIT_SHARE = 0.01  # of the learner's time, since a commit copies all that it keeps


class Learners:
    def __init__(self, server: Server, stopping: Stopping) -> None:
        self._server = server
        self._stopping = stopping
        self._session: SessionHandle | None = None
        self._token = 0
        self._replaced: set[str] = set()
        self._asked_at = -math.inf
        self._changed = asyncio.Event()
        """Set, and replaced, when a learner joins or leaves."""

    def join(self, session: str) -> int:
        """Returns the learner's token. One that was replaced while it was frozen stays out."""
        if session in self._replaced:
            raise RuntimeError(REPLACED)
        if self._session and self._session.id != session:
            log.warning("a new learner replaces the last one")
            self._replaced.add(self._session.id)
            self._session.refuse_publishes(REPLACED)
            if not self._session.is_connected():  # Free its reserved items without the usual wait.
                self._session.end()
        self._token += 1
        self._change_to(self._server.session(session))
        return self._token

    async def leave(self, token: int) -> None:
        self.check(token)
        self._change_to(None)

    async def stop_run(self, token: int) -> None:
        self.check(token)
        self._stopping.stop("learner")

    async def await_stop(self, token: int) -> None:
        while not self._stopping.cause and token == self._token:
            async with running(self._stopping.stopped.wait(), self._changed.wait()) as tasks:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        self.check(token)

    def check(self, token: int) -> None:
        if token != self._token:
            raise RuntimeError(REPLACED)

    def asks_for_commit(self, last_commit_seconds: float) -> bool:
        """Whether to ask for a commit now. It asks often enough that a crash costs few updates."""
        interval = max(_COMMIT_EVERY_SECONDS, last_commit_seconds / _COMMIT_SHARE)
        if clocks.now() - self._asked_at < interval:
            return False
        self._asked_at = clocks.now()
        return True

    @property
    def has_returned(self) -> bool:
        """Whether a learner has joined, and the last one has left."""
        return self._token > 0 and self._session is None

    def has_one(self) -> bool:
        return self._session is not None and self._session.is_connected()

    def is_busy(self) -> bool:
        """Whether the learner is computing, and not waiting for the server."""
        waiting = self._session.waiting() if self._session else None
        return waiting is not None and all(name == names.AWAIT_STOP for _, name in waiting)

    async def wait_for_none(self) -> None:
        while self._session and self._session.is_connected():
            async with running(self._session.wait_disconnected(), self._changed.wait()) as tasks:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)

    def _change_to(self, session: SessionHandle | None) -> None:
        self._session = session
        self._changed.set()
        self._changed = asyncio.Event()
        self._stopping.on_learner(self.has_returned)
