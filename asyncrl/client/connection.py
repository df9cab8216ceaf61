"""A session with one server: sends requests within credit, and resends them after a break."""

import asyncio
import contextlib
import dataclasses
import itertools
import math
import uuid
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from asyncrl.concurrency.clock import Ticker
from asyncrl.concurrency.threads import in_background
from asyncrl.errors import Disconnected, Error, RequestError, SessionLost, from_failure
from asyncrl.nests.codec import Frames, decode, encode, frame_bytes
from asyncrl.nests.nest import Nest
from asyncrl.protocol.credit import Credit, Lane
from asyncrl.protocol.limits import Limits
from asyncrl.protocol.messages import (
    PROTOCOL_VERSION,
    WRITES,
    Catalog,
    Header,
    Notice,
    Op,
    check_size,
)
from asyncrl.protocol.stream import PIECE_BYTES, Stream
from asyncrl.transport import dial
from asyncrl.transport.addresses import Address, parse_address
from asyncrl.transport.diagnosis import secret_problem
from asyncrl.transport.secret import Keys
from asyncrl.transport.sockets import Heartbeat

_SETTLING = (Op.CANCEL, Op.CONFIRM)
_LAGGING_SECONDS = 2.0  # of silence, after which a replica's calls go elsewhere
_LEAVE_SECONDS = 1.0


@dataclass(eq=False, slots=True)
class Pending:
    """A request without a reply. `done(result, error)` is called once, unless it is cancelled."""

    op: str
    name: str
    body: Frames
    done: Callable[[Nest, Error | None], object] | None
    tied: bool = False
    """It relies on a pin, so it ends with the session."""
    id: int = 0
    size: int = 0
    since: float = 0.0
    sent: bool = False

    @property
    def lane(self) -> Lane:
        return self.op, self.name


class Connection:
    def __init__(
        self, address: Address, keys: Keys | None, timeout: float, on_change: Callable[[], None]
    ) -> None:
        self.address = address
        self.keys = keys
        self.session = uuid.uuid4().hex
        self.generation = 0
        """Counts the sessions that the server has started for this client."""
        self.epoch: str | None = None
        self.catalog: Catalog = {}
        self.limits = Limits()
        self.broadcast = address
        self.responsive = False
        self.lost: Error | None = Disconnected("the client is not open; use `async with`")
        """Why no request can succeed, if that is so."""
        self._timeout = timeout
        self._on_change = on_change
        self._numbers = itertools.count(1)
        self._attempts = itertools.count(1)
        self._pending: dict[int, Pending] = {}
        self._held_back: dict[Lane, OrderedDict[int, Pending]] = {}
        self._received: list[int] = []
        self._credit = Credit(self.limits.credit_bytes)
        self._welcomed = False
        self._heard = self._dialled = 0.0
        self._farewell = ""
        self._heartbeat: Heartbeat | None = None
        self._left: asyncio.Event | None = None
        self._diagnosing = False
        self._unacknowledged_bytes = 0

    def open(self) -> None:
        self.lost = None
        self._ticker = Ticker(min(0.5, self._timeout / 8), self._tick)
        self._dial()

    async def close(self) -> None:
        """End the session, so that the server frees what it holds at once."""
        try:
            for pending in list(self._pending.values()):
                if pending.op not in _SETTLING:
                    self._fail(pending, Disconnected("the client was closed"))
            if self.responsive:
                self._left = asyncio.Event()
                self._leave_if_settled()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LEAVE_SECONDS):
                        await self._left.wait()
        finally:
            self._end(Disconnected("the client was closed"))

    def submit(self, pending: Pending) -> None:
        if self.lost:
            if pending.done:
                pending.done(None, type(self.lost)(*self.lost.args))
            return
        pending.id, pending.size = next(self._numbers), frame_bytes(pending.body)
        pending.since = self._ticker.now
        self._pending[pending.id] = pending
        self._held_back.setdefault(pending.lane, OrderedDict())[pending.id] = pending
        self._pump(pending.lane)

    def cancel(self, pending: Pending) -> None:
        """Stop the request if it still can be, and give up whatever it holds on the server."""
        pending.done = None
        if pending.sent:
            self.settle(Op.CANCEL, pending)
        else:
            self._drop(pending)

    def settle(self, op: Op, pending: Pending) -> None:
        self.submit(Pending(op, "", encode(pending.id), None))

    def _pump(self, lane: Lane) -> None:
        while self._welcomed and (line := self._held_back.get(lane)):
            entry = self.catalog.get(lane[1])
            if not self._credit.allows(lane, entry["min_batch"] if entry else 1):
                return
            _, pending = line.popitem(last=False)
            if not line:
                del self._held_back[lane]
            try:
                check_size(pending.op, pending.size, self.limits)
            except RequestError as error:
                self._fail(pending, error)
            else:
                pending.sent = True
                self._credit.take(lane, pending.size)
                self._transmit(pending)

    def _transmit(self, pending: Pending) -> None:
        if self._received and pending.size > PIECE_BYTES // 2:
            self._notify(Notice.PING)  # Later requests will overtake this one, and need the credit.
        received, self._received = self._received, []
        header = Header(pending.op, pending.id, pending.name, received).pack()
        urgent, overtake = pending.op == Op.INFER, pending.op != Op.CANCEL
        self._stream.send([header, *pending.body], urgent=urgent, overtake=overtake)

    def _notify(self, kind: str, body: Nest = None) -> None:
        received, self._received = self._received, []
        self._stream.send([Header(kind, 0, self.session, received).pack(), *encode(body)])

    def _drop(self, pending: Pending) -> None:
        if self._pending.pop(pending.id, None) is None:
            return
        if pending.sent:
            self._credit.give_back(pending.lane, pending.size)
        elif line := self._held_back.get(pending.lane):
            line.pop(pending.id, None)
            if not line:
                del self._held_back[pending.lane]

    def _fail(self, pending: Pending, error: Error) -> None:
        if done := pending.done:
            self.cancel(pending)
            done(None, error)

    def _receive(self, frames: Frames) -> None:
        self._heard = self._ticker.now
        stream = self._stream
        try:
            for message in stream.receive(frames):
                if stream is self._stream and not self.lost:
                    self._dispatch(Header.unpack(message[0]), decode(message[1:], depth=400))
                    self._acknowledge(frame_bytes(message))
        except RequestError as error:
            self._end(Disconnected(f"{self.address} is not an asyncrl server: {error}"))

    def _acknowledge(self, size: int) -> None:
        """The server keeps replies until it hears of them, and stops when it holds too many."""
        self._unacknowledged_bytes += size
        if self._unacknowledged_bytes > self.limits.credit_bytes // 2:
            self._unacknowledged_bytes = 0
            if self._received and self._welcomed:
                self._notify(Notice.PING)

    def _dispatch(self, header: Header, body: Nest) -> None:
        if header.kind == Notice.RESULT:
            self._on_reply(header.id, body, None)
        elif header.kind == Notice.FAILURE:
            self._on_reply(header.id, None, from_failure(body))
        elif header.kind == Notice.WELCOME:
            self._on_welcome(body)
        elif header.kind == Notice.CATALOG:
            self._on_catalog(body)
        elif header.kind == Notice.STRANGER:
            self._redial()
        elif header.kind == Notice.CLOSING:
            self._on_closing(body)
        if self._welcomed and not self.responsive:
            self._set_responsive(True)

    def _on_reply(self, number: int, result: Nest, error: Error | None) -> None:
        self._received.append(number)
        if pending := self._pending.get(number):
            self._drop(pending)
            self._pump(pending.lane)
            pending.body = []
            if pending.done:
                pending.done(result, error)
            if self._left:
                self._leave_if_settled()

    def _leave_if_settled(self) -> None:
        if not any(pending.op == Op.CONFIRM for pending in self._pending.values()):
            self._notify(Op.LEAVE)

    def _on_linked(self, connected: bool) -> None:
        if not connected:
            self._redial()
            return
        # The server drops what is not listed, so a cancelled request need not be sent again.
        for pending in list(self._pending.values()):
            if pending.done is None and pending.op not in _SETTLING:
                self._drop(pending)
        waiting = [number for number, pending in self._pending.items() if pending.sent]
        hello = {"protocol": PROTOCOL_VERSION, "attempt": next(self._attempts), "waiting": waiting}
        self._received = []
        self._notify(Notice.HELLO, hello)

    def _on_welcome(self, welcome: Nest) -> None:
        if not welcome["resumed"] or self.epoch != welcome["epoch"]:
            self.generation += 1
            self._lose_session(
                "restarted" if self.epoch != welcome["epoch"] else "ended the session"
            )
        self.epoch, self._farewell = welcome["epoch"], ""
        known = {field.name for field in dataclasses.fields(Limits)}
        self.limits = Limits(**{k: v for k, v in welcome["limits"].items() if k in known})
        self._credit.budget = self.limits.credit_bytes
        self.broadcast = parse_address(welcome["broadcast"])
        if self.broadcast.wildcard:
            self.broadcast = dataclasses.replace(self.broadcast, host=self.address.host)
        alive = Header(Notice.ALIVE, 0, self.session).pack()
        if not self.address.in_process:
            interval = min(5.0, welcome["session_timeout"] / 5)
            self._heartbeat = Heartbeat(self.address, self.keys, alive, interval)
        self._welcomed = self.responsive = True
        for pending in list(self._pending.values()):
            if pending.sent:
                self._transmit(pending)
        self._on_catalog(welcome["catalog"])

    def _lose_session(self, cause: str) -> None:
        """Fail what depended on the old session, and line the rest up to be sent afresh."""
        failed = []
        for pending in list(self._pending.values()):
            self._drop(pending)
            doubtful = pending.sent and pending.op in WRITES
            pending.sent = False
            if pending.done and (doubtful or pending.tied):
                outcome = "may or may not have applied" if doubtful else "lost its pin"
                text = f"{self.address} {cause}, so {pending.op} on {pending.name!r} {outcome}"
                failed.append((pending.done, SessionLost(text)))
            elif pending.done:
                self._pending[pending.id] = pending
                self._held_back.setdefault(pending.lane, OrderedDict())[pending.id] = pending
        for done, error in failed:
            done(None, error)

    def _on_catalog(self, catalog: Catalog) -> None:
        self.catalog = catalog
        for lane in list(self._held_back):
            self._pump(lane)
        self._on_change()

    def _on_closing(self, cause: str | None) -> None:
        self._farewell = cause or "it has shut down"
        refused = not self._welcomed
        if refused or self.address.in_process:  # Neither would be different next time.
            self._end(Disconnected(f"cannot reach {self.address}: {self._farewell}"))
        else:
            self._redial()

    def _tick(self) -> None:
        now = self._ticker.now
        silence = now - self._heard
        if now - max(self._heard, self._dialled) > self._timeout / 2:
            self._redial()
        elif self._welcomed:
            self._notify(Notice.PING)
        if not (self._welcomed or self._diagnosing or self.address.in_process):
            self._diagnosing = True
            in_background(self._on_diagnosis, secret_problem, self.address, self.keys)
        if self.responsive and silence > _LAGGING_SECONDS:
            self._set_responsive(False)
        if silence > self._timeout:
            cause = self._farewell or "is a server running there?"
            for pending in list(self._pending.values()):
                if now - pending.since > self._timeout or pending.since <= self._heard:
                    text = f"no answer from {self.address} for {self._timeout:g} s: {cause}"
                    self._fail(pending, Disconnected(text))

    def _on_diagnosis(self, problem: str | None) -> None:
        self._diagnosing = False
        if problem and not self._welcomed:
            self._farewell = problem
            if self.epoch is None:  # A server that we have reached before may yet come back.
                self._end(Disconnected(f"cannot reach {self.address}: {problem}"))

    def _set_responsive(self, responsive: bool) -> None:
        self.responsive = responsive
        self._on_change()

    def _dial(self) -> None:
        self._dialled = self._ticker.now
        self._dealer = dial(self.address, self.keys, self._receive, self._on_linked)
        self._stream = Stream(self._dealer.send, asyncio.get_running_loop().call_soon, math.inf)

    def _hang_up(self) -> None:
        self._welcomed = self.responsive = False
        self._dealer.close()
        if self._heartbeat:
            self._heartbeat.close()
        if self._left:
            self._left.set()

    def _redial(self) -> None:
        """A fresh socket, since the old one may be half open or hold half a message."""
        self._hang_up()
        if not self._left:
            self._dial()
            self._on_change()

    def _end(self, error: Error) -> None:
        if self.lost:
            return
        self.lost = error
        self._ticker.stop()
        self._hang_up()
        self._on_change()
        for pending in list(self._pending.values()):
            self._fail(pending, type(error)(*error.args))
        self._pending.clear()
        self._held_back.clear()
