"""Model calls that a thread sends and waits for by itself, with no loop in between.

A blocking client's loop is in another thread, and going there and back would be most of a small
call's cost. So the calling thread drives a `ClientSession` of its own, over a blocking socket. The
client's ordinary connection still does the rest: it sends the heartbeats, has the catalog, and
notices when the server restarts.
"""

import time
from collections.abc import Callable
from typing import Any

from asyncrl.client.router import Router
from asyncrl.client.rows import Sharing
from asyncrl.concurrency.forks import watch_for_forks
from asyncrl.errors import Disconnected, Error
from asyncrl.nests.codec import Frames
from asyncrl.protocol.client_session import ClientSession, State
from asyncrl.protocol.frames import Part
from asyncrl.protocol.messages import Channel
from asyncrl.protocol.pending import PendingRows
from asyncrl.transport import BlockingSocket, dial_blocking

_CLOSING_SECONDS = 0.005  # between two looks at whether the line is free


class DirectLine:
    """A third channel to the router's only server, for one thread at a time.

    It is the `Link` of its own session. The session's clock advances only while that thread waits.
    """

    def __init__(self, router: Router) -> None:
        self.users: dict[object, None] = {}
        """A thread adds a token of its own, and may use the line if that is the only one.

        Ctrl-C can fall between acquiring a lock and the `try` that releases it. A token is added
        inside the `try`, and removed by one instruction, so none is ever left behind.
        """
        self._is_inherited = False
        self._router = router
        connection = self._connection = router.first
        self._session = ClientSession(
            self, connection.name, Channel.DIRECT, str(connection.address), connection.timeout
        )
        self.sharing = Sharing([self._session])
        self._tick_seconds = min(0.5, connection.timeout / 8)
        self._now = 0.0
        self._socket: BlockingSocket
        self._must_greet = False
        self._generation = 0
        """The generation of the ordinary connection's session, when this line last dialled."""
        self._outcome: tuple[Any, Error | None] | None = None
        watch_for_forks(self)

    def on_fork(self) -> None:
        self.users[self] = None  # Calls then go to the client's thread, which refuses them.
        self._is_inherited = True

    def exchange(self, message: PendingRows) -> list[Part]:
        """Send the rows, and wait for their answer."""
        session = self._session
        key = message.route.key
        self._outcome = None
        try:
            if self._generation != self._connection.terms.generation:
                self._start()
            message.done = self._on_answer
            message.floor = self._router.seen.get(key, 0)
            session.requests.submit(message)
            while self._outcome is None:
                self._wait()
        except BaseException:  # Such as Ctrl-C, which may have come in the middle of a send.
            self._generation = 0
            if message.id:
                session.requests.cancel(message)
            raise
        parts, error = self._outcome
        if error:
            raise error
        if parts[0].version != message.floor and parts[0].plan:
            self._router.saw_answer(message, parts[0].version)
        return parts

    def close(self) -> None:
        """Call it after the connection has closed. A waiting thread notices within a tick."""
        if self._is_inherited:
            return
        self.users[self] = None
        while len(self.users) > 1:
            time.sleep(_CLOSING_SECONDS)
        self.sharing.close()
        self._session.end(Disconnected("the client was closed"))

    def dial(self) -> Callable[[Frames], object]:
        connection = self._connection
        self._socket = dial_blocking(
            connection.address, connection.keys, self._tick_seconds, connection.timeout / 2
        )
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
        """Connect afresh, and wait for the welcome.

        If the server has restarted, the session must learn that before the call is submitted.
        Otherwise it would assume that the call's pin belongs to the old session, and fail the call.
        """
        session = self._session
        generation = self._connection.terms.generation
        if lost := self._connection.lost:
            raise type(lost)(*lost.args)
        session.requests.forget_all()  # An interrupted call may have left its credit taken.
        if session.lost:
            session.open()
        else:
            session.redial()
        while (
            session.state is not State.OPEN
            and self._connection.calls.responsive
            and not session.lost
        ):
            self._wait()
        self._generation = generation

    def _wait(self) -> None:
        """Receive one message, or let one tick pass."""
        session = self._session
        # A hello after the client's goodbye would start a session that no one ends.
        if self._must_greet and self._connection.calls.state not in (State.LEAVING, State.ENDED):
            self._must_greet = False
            session.linked()
        frames = self._socket.receive()
        if lost := self._connection.calls.lost:
            session.end(lost)
        elif frames:
            session.receive(frames)
        else:
            if self._socket.broken:
                session.redial()
            self._now += self._tick_seconds
            session.tick(self._now)

    def _on_answer(self, parts: Any, error: Error | None) -> None:
        self._outcome = parts, error
