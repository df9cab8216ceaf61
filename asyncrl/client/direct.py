"""Model calls that a thread sends and waits for by itself, with no loop in between."""

import threading
from collections.abc import Callable
from typing import Any

from asyncrl.client.router import Router
from asyncrl.client.sharing import Sharing
from asyncrl.errors import Disconnected, Error
from asyncrl.nests.codec import Frames
from asyncrl.protocol.client_session import ClientSession, State
from asyncrl.protocol.frames import Part
from asyncrl.protocol.messages import Channel
from asyncrl.protocol.pending import PendingRows
from asyncrl.transport import BlockingSocket, dial_blocking


class DirectLine:
    """A third channel to the router's only server, whose connection keeps the client alive for it.

    It is the `Link` of its session, for whichever thread holds `lock`. Its clock runs only while
    that thread waits.
    """

    def __init__(self, router: Router) -> None:
        self.lock = threading.Lock()
        self._router = router
        far = self._far = router.first
        self._session = ClientSession(self, far.name, Channel.DIRECT, str(far.address), far.timeout)
        self.sharing = Sharing([self._session])
        self._tick_seconds = min(0.5, far.timeout / 8)
        self._now = 0.0
        self._socket: BlockingSocket
        self._must_greet = False
        self._generation = 0
        """That of the connection's own session, when this one last dialled."""
        self._outcome: tuple[Any, Error | None] | None = None

    def exchange(self, message: PendingRows) -> list[Part]:
        """Send the rows, and wait for their answer."""
        session, key = self._session, message.route.key
        self._outcome = None
        try:
            if self._generation != self._far.terms.generation:
                self._start()
            message.done, message.floor = self._keep, self._router.seen.get(key, 0)
            session.submit(message)
            while self._outcome is None:
                self._wait()
        except BaseException:  # Such as Ctrl-C, which may have come in the middle of a send.
            self._generation = 0
            if message.id:
                session.cancel(message)
            raise
        parts, error = self._outcome
        if error:
            raise error
        if parts[0].version != message.floor and parts[0].plan:
            self._router.saw_answer(message, parts[0].version)
        return parts

    def close(self) -> None:
        """After the connection has closed, which a waiting thread notices within a tick."""
        with self.lock:
            self.sharing.close()
            self._session.end(Disconnected("the client was closed"))

    def dial(self) -> Callable[[Frames], object]:
        far = self._far
        self._socket = dial_blocking(far.address, far.keys, self._tick_seconds, far.timeout / 2)
        self._must_greet = True
        return self._socket.send

    def hang_up(self) -> None:
        self._socket.close()

    def defer(self, function: Callable[[], None]) -> None:
        function()

    def changed(self) -> None:
        pass

    def settled(self) -> None:
        pass

    def _start(self) -> None:
        """Learn of a restart before a call is made, or one with a new pin would fail for it."""
        session, generation = self._session, self._far.terms.generation
        if lost := self._far.lost:
            raise type(lost)(*lost.args)
        if session.lost:
            session.open()
        else:
            session.redial()
        while session.state is not State.OPEN and self._far.calls.responsive and not session.lost:
            self._wait()
        self._generation = generation

    def _wait(self) -> None:
        session = self._session
        # A hello after the client's goodbye would start a session that no one ends.
        if self._must_greet and self._far.calls.state not in (State.LEAVING, State.ENDED):
            self._must_greet = False
            session.linked()
        frames = self._socket.receive()
        if lost := self._far.calls.lost:
            session.end(lost)
        elif frames:
            session.receive(frames)
        else:
            if self._socket.broken:
                session.redial()
            self._now += self._tick_seconds
            session.tick(self._now)

    def _keep(self, parts: Any, error: Error | None) -> None:
        self._outcome = parts, error
