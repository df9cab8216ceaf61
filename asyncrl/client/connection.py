"""A client's link to one server: two channels, so that bulk data never delays a model call.

Each channel is a socket that drives a `ClientSession`. A request's kind decides its channel, never
its size, so the requests to one service keep their order.
"""

import asyncio
import contextlib
import dataclasses
import uuid
from collections.abc import Callable

from asyncrl.concurrency.clocks import Ticker
from asyncrl.concurrency.threads import in_thread
from asyncrl.errors import Disconnected, Error
from asyncrl.nests.codec import Frames
from asyncrl.protocol.client_session import ClientSession, State
from asyncrl.protocol.messages import ON_CALLS, Channel, Header, Notice, Op
from asyncrl.protocol.open_requests import OpenRequests
from asyncrl.protocol.pending import Pending
from asyncrl.transport import dial
from asyncrl.transport.addresses import Address, parse_address
from asyncrl.transport.diagnosis import secret_problem
from asyncrl.transport.secret import Keys
from asyncrl.transport.sockets import Heartbeat

_LEAVE_SECONDS = 1.0


class _Socket:
    """The `Link` of one channel's session, on the running loop."""

    def __init__(
        self, connection: "Connection", channel: Channel, changed: Callable[[], None]
    ) -> None:
        self.session = ClientSession(
            self, connection.name, channel, str(connection.address), connection.timeout
        )
        self.session.server_may_return = not connection.address.in_process
        self.changed = changed
        self.settled = connection.changed.set
        self._connection = connection

    def dial(self) -> Callable[[Frames], object]:
        self._dealer = dial(
            self._connection.address, self._connection.keys, self.session.receive, self._linked
        )
        return self._dealer.send

    def hang_up(self) -> None:
        self._dealer.close()

    def defer(self, function: Callable[[], None]) -> None:
        asyncio.get_running_loop().call_soon(function)

    def _linked(self, connected: bool) -> None:
        if connected:
            self.session.linked()
        else:
            self.session.redial()


class Connection:
    def __init__(
        self, address: Address, keys: Keys | None, timeout: float, on_change: Callable[[], None]
    ) -> None:
        self.address = address
        self.keys = keys
        self.timeout = timeout
        self.name = uuid.uuid4().hex
        """The server knows this client by this name, so it must not be guessable."""
        self.changed = asyncio.Event()
        """Set whenever the state of a session has changed. `close` waits for it."""
        self.calls = _Socket(self, Channel.CALLS, self._on_calls_change).session
        self.bulk = _Socket(self, Channel.BULK, self._on_bulk_change).session
        self.terms = self.calls.terms
        self._on_change = on_change
        self._heartbeat: Heartbeat | None = None
        self._diagnosing = False

    @property
    def lost(self) -> Error | None:
        """The error that ended the connection, or None while it can still be used."""
        return self.calls.lost

    @property
    def broadcast(self) -> Address:
        address = parse_address(self.terms.broadcast)
        return dataclasses.replace(address, host=self.address.host) if address.wildcard else address

    def open(self) -> None:
        self._ticker = Ticker(min(0.5, self.timeout / 8), self._tick)
        self.calls.open()
        self.bulk.open()

    async def close(self) -> None:
        """End the sessions, so that the server frees what they hold at once."""
        closed = Disconnected("the client was closed")
        try:
            self.calls.requests.fail_all(closed)
            self.bulk.requests.fail_all(closed)
            await self._until(lambda: not (self.bulk.responsive and self.bulk.requests.unsettled))
            if reachable := [one for one in (self.calls, self.bulk) if one.responsive]:
                reachable[0].leave()  # One goodbye ends all of a client's sessions.
                await self._until(lambda: self.lost is not None)
        finally:
            self.calls.end(closed)

    def submit(self, pending: Pending) -> None:
        self._requests_of(pending).submit(pending)

    def cancel(self, pending: Pending) -> None:
        """Stop the request if that is still possible, and release what it holds on the server."""
        self._requests_of(pending).cancel(pending)

    def confirm(self, pending: Pending) -> None:
        self._requests_of(pending).settle(Op.CONFIRM, pending)

    def _requests_of(self, pending: Pending) -> OpenRequests:
        return (self.calls if pending.lane[0] in ON_CALLS else self.bulk).requests

    async def _until(self, condition: Callable[[], bool]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LEAVE_SECONDS):
                while not condition():
                    self.changed.clear()
                    await self.changed.wait()

    def _on_calls_change(self) -> None:
        is_open = self.calls.state is State.OPEN
        if is_open and not self._heartbeat and not self.address.in_process:
            alive = Header(Notice.ALIVE, 0, self.name).pack()
            interval = min(5.0, self.terms.session_timeout / 5)
            self._heartbeat = Heartbeat(self.address, self.keys, alive, interval)
        elif self._heartbeat and not is_open:
            self._heartbeat.close()
            self._heartbeat = None
        bulk_is_idle = self.bulk.state is State.OPEN and not self.bulk.requests.sent
        if bulk_is_idle and self.calls.state is State.DIALLING:
            self.bulk.redial()  # It sends no pings, so it would not notice the same break.
        if self.calls.lost:
            self._ticker.stop()
            self.bulk.end(self.calls.lost)
        self.changed.set()
        self._on_change()

    def _on_bulk_change(self) -> None:
        if self.bulk.lost:
            self.calls.end(self.bulk.lost)
        self.changed.set()

    def _tick(self) -> None:
        self.calls.tick(self._ticker.now)
        self.bulk.tick(self._ticker.now)
        is_connecting = self.calls.state in (State.DIALLING, State.GREETING)
        if is_connecting and not (self._diagnosing or self.address.in_process):
            self._diagnosing = True
            diagnosis = in_thread("diagnosis", secret_problem, self.address, self.keys)
            diagnosis.add_done_callback(self._on_diagnosis)

    def _on_diagnosis(self, diagnosis: asyncio.Future[str | None]) -> None:
        """ZeroMQ does not report a wrong secret. This gets the result of a thread that tests it."""
        self._diagnosing = False
        problem = diagnosis.result()
        if problem and self.calls.state is not State.OPEN:
            self.calls.unreachable_cause = self.bulk.unreachable_cause = problem
            if self.terms.epoch is None:  # A server that we have reached before may yet come back.
                self.calls.end(Disconnected(f"cannot reach {self.address}: {problem}"))
