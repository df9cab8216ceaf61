"""What a server remembers of one client, across its connections."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from asyncrl.nests.codec import Frames, frame_bytes
from asyncrl.nests.nest import Nest
from asyncrl.protocol.credit import Credit, Lane

_UNREAD_BUDGETS = 4


@dataclass(slots=True)
class Record:
    """A request, kept until its reply has arrived, so that a resent one is not run again."""

    lane: Lane
    size: int
    stop: Callable[[], object] | None = None
    reply: Frames | None = None
    forgotten: bool = False


class Session:
    def __init__(self, name: str, credit_bytes: int) -> None:
        self.name = name
        self.heard = 0.0
        self.ended = False
        self.attempt = 0
        """Counts the client's connections, so that a late hello on an old one is ignored."""
        self.credit = Credit(credit_bytes)
        self.records: dict[int, Record] = {}
        self.reply_bytes = 0
        """Of the replies that the client has not acknowledged."""
        self._put_off: deque[tuple[Record, Callable[[], None]]] = deque()
        self._holds: dict[int, Callable[[bool], object]] = {}

    def open(self, number: int, lane: Lane, size: int) -> Record:
        self.credit.take(lane, size)
        self.records[number] = record = Record(lane, size)
        return record

    def start(self, record: Record, run: Callable[[], None]) -> None:
        """Requests wait while the client leaves replies unread: a reply can be far larger."""
        self._put_off.append((record, run))
        self.catch_up()

    def catch_up(self) -> None:
        while self._put_off and self.reply_bytes <= _UNREAD_BUDGETS * self.credit.budget:
            record, run = self._put_off.popleft()
            if not record.forgotten:
                run()

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if record := self.records.pop(number, None):
                record.forgotten = True
                self.credit.give_back(record.lane, record.size)
                self.reply_bytes -= frame_bytes(record.reply or ())
                if record.stop:
                    record.stop()

    def hold(self, number: int, settle: Callable[[bool], object]) -> None:
        """Tie a pin, lease or reserved items to a request. `settle(confirmed)` is called once."""
        self._holds[number] = settle

    def confirm(self, number: int) -> None:
        if settle := self._holds.pop(number, None):
            settle(True)

    def cancel(self, number: int) -> None:
        if (record := self.records.get(number)) and record.stop:
            record.stop()
        if settle := self._holds.pop(number, None):
            settle(False)

    def end(self) -> None:
        self.ended = True
        # Waiting requests stop first, or they would take what the holds give back.
        self.forget(list(self.records))
        for number in list(self._holds):
            self.cancel(number)


@dataclass(slots=True)
class Request:
    """What a service is given."""

    session: Session
    id: int
    body: Nest
    size: int
    """In bytes, as it arrived."""

    def hold(self, settle: Callable[[bool], object]) -> None:
        self.session.hold(self.id, settle)
