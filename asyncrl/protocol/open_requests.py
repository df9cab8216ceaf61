"""The requests of one client session that have no reply yet: the ordinary path of a request.

`submit` numbers a request and sends it, or holds it back until it has credit and a connection.
`on_reply` hands the reply to the caller. `ClientSession` makes the connection, and repairs it.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from asyncrl.errors import Disconnected, Error, RequestError, SessionLost
from asyncrl.nests.codec import encode
from asyncrl.nests.nest import Nest
from asyncrl.protocol.credit import Credit, Lane
from asyncrl.protocol.handshake import Terms
from asyncrl.protocol.messages import WAITS, WRITES, Header, Notice, Op, check_size
from asyncrl.protocol.pending import Pending, PendingRows
from asyncrl.protocol.routes import Slots
from asyncrl.protocol.stream import Stream

_SETTLING = (Op.CANCEL, Op.CONFIRM)
_Line = OrderedDict[int, Pending]


class Owner(Protocol):
    """The `ClientSession` that has these requests."""

    client: str
    terms: Terms

    def guard(self, function: Callable[..., object], *args: Any) -> None: ...

    def on_settled(self) -> None: ...


class OpenRequests:
    def __init__(self, session: Owner) -> None:
        self.lost: Error | None = Disconnected("the client is not open; use `async with`")
        """The error that ended the session, or None while it can still be used."""
        self.may_send = False
        """Whether the server has welcomed the current connection."""
        self.now = 0.0
        self.sent: dict[int, Pending] = {}
        """The requests that were sent and have no reply, by id, in the order of sending."""
        self.unsettled = 0
        """How many cancels and confirms have no reply yet."""
        self.unacknowledged: list[int] = []
        """The ids of the replies that have arrived, until the server is told of them."""
        self.credit = Credit(session.terms.limits.credit_bytes)
        self._session = session
        self._outbox = _Outbox(self._take_credit)
        self._numbers = itertools.count(1)
        self._unacknowledged_bytes = 0
        self._smallest_limit = 0
        """The smallest of the server's size limits. A request within it needs no check."""

    # A request's way

    def submit(self, pending: Pending) -> None:
        if self.lost:
            pending.fail(self.lost)
            return
        pending.id = next(self._numbers)
        pending.since = self.now
        if self.may_send and not self._outbox.held and self._take_credit(pending):
            self._send(pending)
        else:
            self._outbox.add(pending)
            self._release(pending.lane)

    def _take_credit(self, pending: Pending) -> bool:
        return self.credit.take(pending.lane, pending.size, self._min_batch)

    def _min_batch(self, name: str) -> int:
        entry = self._session.terms.catalog.get(name)
        return entry.min_batch if entry else 1

    def _release(self, lane: Lane) -> None:
        """Send the held requests that can now go, after a change in this lane."""
        if self.may_send:
            for pending in self._outbox.release(lane):
                self._send(pending)

    def _send(self, pending: Pending) -> None:
        """Send a request for the first time. It must have taken its credit."""
        if pending.size > self._smallest_limit:
            try:
                check_size(pending.lane[0], pending.size, self._session.terms.limits)
            except RequestError as error:
                self.credit.give_back(pending.lane, pending.size)
                pending.fail(error)
                return
        pending.sent = True
        self.sent[pending.id] = pending
        self._session.guard(self._transmit, pending)

    def _transmit(self, pending: Pending) -> None:
        """Put the request on the connection, with the ids of the replies that have arrived."""
        acks = self.unacknowledged
        self.unacknowledged = []
        if isinstance(pending, PendingRows):
            self._stream.send_frame(pending.pack(self._routes, acks, self._session.terms.shared))
        else:
            op, name = pending.lane
            header = Header(op, pending.id, name, acks).pack()
            self._stream.send([header, *pending.body], urgent=False)

    def on_reply(self, number: int, size: int, result: Any, error: Error | None) -> None:
        self.unacknowledged.append(number)
        self._unacknowledged_bytes += size
        if pending := self.sent.pop(number, None):
            self.credit.give_back(pending.lane, pending.size)
            if self._outbox.held:
                self._release(pending.lane)
            done = pending.done
            pending.done = None
            pending.body = []
            if pending.tickets:
                pending.tickets.on_reply(is_refused=error is not None)
            if done:  # `Stacker._deliver` for single calls. For others it resolves a future.
                done(result, error)
            elif pending.lane[0] in _SETTLING:
                self.unsettled -= 1
                if not self.unsettled:
                    self._session.on_settled()
        # The server keeps replies until it hears of them, and stops when it holds too many.
        if self._unacknowledged_bytes > self.credit.budget // 2 and self.may_send:
            self.notify(Notice.PING)

    def notify(self, kind: str, body: Nest = None) -> None:
        """Send a message that needs no reply, ahead of any large one that is under way."""
        acks = self.unacknowledged
        self.unacknowledged = []
        self._unacknowledged_bytes = 0
        if acks and self._stream.is_backed_up():
            # If an ack passed its own request on the way, the server would run that again.
            self._stream.send([Header(Notice.PING, 0, "", acks).pack(), *encode(None)])
            acks = []
        header = Header(kind, 0, self._session.client, acks).pack()
        self._stream.send_ahead([header, *encode(body)])

    # Ending requests early

    def cancel(self, pending: Pending) -> None:
        """Stop the request if that is still possible, and release what it holds on the server."""
        pending.done = None
        if pending.sent:
            self.settle(Op.CANCEL, pending)
        else:
            self._outbox.discard(pending)
            self._release(pending.lane)

    def settle(self, op: Op, pending: Pending) -> None:
        """Send a cancel or a confirm of the request."""
        if not self.lost:
            self.unsettled += 1
        self.submit(Pending(op, "", encode(pending.id), None))

    def abort(self, pending: Pending, error: Error) -> None:
        """Cancel the request, and raise the error in its caller."""
        if done := pending.done:
            self.cancel(pending)
            done(None, error)

    def fail_all(self, error: Error) -> None:
        """Fail every request that waits. Only leases are cancelled, since the session will end."""
        for pending in self.in_order():
            if pending.done:
                self._outbox.discard(pending)
                if pending.sent and pending.lane[0] == Op.JOBS_LEASE:
                    self.settle(Op.CANCEL, pending)  # Or its task would lose an attempt.
                pending.fail(error)

    def in_order(self) -> list[Pending]:
        return sorted([*self.sent.values(), *self._outbox.held.values()], key=lambda one: one.id)

    # A new connection

    def use(self, stream: Stream) -> None:
        """Switch to a new connection. Nothing is sent on it until `resend`."""
        self.may_send = False
        self._stream = stream
        self._routes = Slots()

    def unwanted(self) -> list[Pending]:
        """The requests that were sent and then cancelled. They need not be sent again."""
        sent = self.sent.values()
        return [one for one in sent if one.done is None and one.lane[0] not in _SETTLING]

    def forget(self, pending: Pending) -> None:
        del self.sent[pending.id]
        self.credit.give_back(pending.lane, pending.size)

    def forget_all(self) -> None:
        self.sent = {}
        self.unsettled = 0
        self.credit.used.clear()
        self._outbox = _Outbox(self._take_credit)

    def start_afresh(self, cause: str) -> list[tuple[Pending, Error]]:
        """Queue the requests again for a new session. Returns those that must fail instead."""
        failed: list[tuple[Pending, Error]] = []
        everything = self.in_order()
        self.forget_all()
        for pending in everything:
            op, name = pending.lane
            is_doubtful = pending.sent and op in WRITES
            pending.sent = False
            if is_doubtful or (pending.tied and self._session.terms.epoch):
                outcome = "may or may not have applied" if is_doubtful else "lost its hold"
                failed.append((pending, SessionLost(f"{cause}, so {op} on {name!r} {outcome}")))
            elif pending.done:
                self._outbox.add(pending)
        return failed

    def resend(self) -> None:
        """After a welcome: send every request that has no reply."""
        limits = self._session.terms.limits
        self.credit.budget = limits.credit_bytes
        self._smallest_limit = min(limits.message_bytes, limits.weights_bytes)
        self.may_send = True
        self.notify(Notice.PING)  # So that the server knows that the welcome has come.
        for pending in list(self.sent.values()):
            self._transmit(pending)

    def release_all(self) -> None:
        for lane in self._outbox.lanes():
            self._release(lane)


class _Outbox:
    """The requests that are held back, because they have no credit or no connection.

    Requests to one service leave in the order in which they were made. The exception is a request
    that may wait on the server indefinitely, such as a `put` to a full queue. If its lane has no
    credit, it steps aside. Otherwise it could hold up the very request that would end the wait.
    """

    def __init__(self, take_credit: Callable[[Pending], bool]) -> None:
        self.held: dict[int, Pending] = {}
        self._take_credit = take_credit
        self._in_order: dict[Lane, _Line] = {}
        """The requests that keep their order, by service."""
        self._aside: dict[Lane, _Line] = {}
        """The requests that have stepped aside, by lane."""

    def add(self, pending: Pending) -> None:
        self.held[pending.id] = pending
        self._in_order.setdefault(_service(pending.lane), OrderedDict())[pending.id] = pending

    def discard(self, pending: Pending) -> None:
        if self.held.pop(pending.id, None):
            _remove(self._in_order, _service(pending.lane), pending)
            _remove(self._aside, pending.lane, pending)

    def lanes(self) -> list[Lane]:
        """The lanes to pass to `release`, in order to send everything that can go."""
        return [*self._aside, *(next(iter(line.values())).lane for line in self._in_order.values())]

    def release(self, lane: Lane) -> Iterator[Pending]:
        """Yield the requests that can now go, after a change in this lane.

        Each has taken credit.
        """
        while (line := self._aside.get(lane)) and self._take_credit(next(iter(line.values()))):
            yield self._pop_first(line)
        service = _service(lane)
        while line := self._in_order.get(service):
            pending = next(iter(line.values()))
            if pending.lane not in self._aside and self._take_credit(pending):
                yield self._pop_first(line)
            elif pending.lane[0] in WAITS:
                _remove(self._in_order, service, pending)
                self._aside.setdefault(pending.lane, OrderedDict())[pending.id] = pending
            else:
                return

    def _pop_first(self, line: _Line) -> Pending:
        pending = next(iter(line.values()))
        self.discard(pending)
        return pending


def _service(lane: Lane) -> Lane:
    """A lane's service, such as `("queue", "episodes")`. The whole store is one service."""
    op, name = lane
    kind = op.partition(".")[0]
    return kind, "" if kind == "store" else name


def _remove(lines: dict[Lane, _Line], name: Lane, pending: Pending) -> None:
    if line := lines.get(name):
        line.pop(pending.id, None)
        if not line:
            del lines[name]
