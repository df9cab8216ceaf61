"""Which waiting rows make the next batch.

Rows that can share a batch, such as those of one shape and version, are in one *bucket*. Clients
take turns to choose the bucket, and each client's buckets take turns too. So no caller can be
starved, either by a flood of calls or by many shapes. A bucket that has fewer than `min_batch` rows
gives up its turns, until it gets more rows or `max_wait` has passed.
"""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from asyncrl.errors import ConfigError
from asyncrl.protocol.server_session import CallMessage, Session

Span = tuple[CallMessage, int, int]
"""`(message, start, stop)`: some of a message's rows. A named tuple would slow each call."""


@dataclass(frozen=True)
class Batching:
    max_batch: int = 256
    min_batch: int = 1
    max_wait: float | None = None
    inline: bool = False
    """Batches run on the server's loop, and not in a thread."""

    def __post_init__(self) -> None:
        if not isinstance(self.inline, bool):
            raise ConfigError(f"inline must be True or False, not {self.inline!r}")
        for name in ("max_batch", "min_batch"):
            if not isinstance(value := getattr(self, name), int) or value < 1:
                raise ConfigError(f"{name} must be a positive integer, not {value!r}")
        if self.min_batch > self.max_batch:
            raise ConfigError(f"min_batch {self.min_batch} is over max_batch {self.max_batch}")
        if self.max_wait is None:
            if self.min_batch > 1:
                raise ConfigError("min_batch needs max_wait: seconds, or math.inf to wait for ever")
        elif not isinstance(self.max_wait, int | float) or not self.max_wait >= 0:
            raise ConfigError(f"max_wait must be zero or more seconds, not {self.max_wait!r}")


class _Bucket:
    def __init__(self, name: Hashable) -> None:
        self.name = name
        self.rows = 0
        self.lines: OrderedDict[Session, OrderedDict[CallMessage, None]] = OrderedDict()
        """Each client's calls, oldest first."""

    def due(self, rules: Batching) -> float:
        """When a batch may start if no more rows come."""
        if self.rows >= rules.min_batch:
            return -math.inf
        firsts = [next(iter(line)) for line in self.lines.values()]
        if any(message.due for message in firsts):
            return -math.inf
        return min(message.arrived for message in firsts) + (rules.max_wait or 0.0)


class Backlog:
    """The waiting rows of one key."""

    def __init__(self) -> None:
        self.rows = 0
        self._new: list[CallMessage] = []
        """Calls that are not sorted into buckets yet. Usually they all make the next batch."""
        self._buckets: dict[Hashable, _Bucket] = {}
        self._turns: OrderedDict[Session, OrderedDict[_Bucket, None]] = OrderedDict()
        """The clients, in the order of their turns. Each has its buckets, also in turn order."""
        self._alarms: list[tuple[float, int, _Bucket]] = []
        """A heap of (due time, tie-breaker, bucket), for buckets that `min_batch` holds back."""
        self._alarm_numbers = itertools.count()
        self._held_back_by: tuple[int, float | None] = 1, None
        """The `min_batch` and `max_wait` under which buckets gave up their turns."""

    def __bool__(self) -> bool:
        return bool(self._new or self._buckets)

    def add(self, message: CallMessage) -> None:
        self._new.append(message)
        self.rows += message.rows - message.taken

    def discard(self, message: CallMessage) -> None:
        self._sort_new()
        bucket = self._buckets.get(message.bucket)
        if bucket and message in bucket.lines.get(message.session, ()):
            del bucket.lines[message.session][message]
            self._on_removed(bucket, message.session, message.rows - message.taken)

    def remove_client(self, client: Session) -> list[CallMessage]:
        """Remove and return all of a client's calls."""
        self._sort_new()
        calls = [
            message for bucket in self._buckets.values() for message in bucket.lines.get(client, ())
        ]
        for message in calls:
            self.discard(message)
        return calls

    def take(self, rules: Batching, now: float) -> list[Span]:
        """Remove and return the next batch, which is empty if none may start yet."""
        all_fit = not self._buckets and rules.min_batch <= self.rows <= rules.max_batch
        if all_fit and (spans := self._take_all_new()):
            return spans
        self._sort_new()
        self._wake(rules, now)
        while self._turns:
            client, buckets = next(iter(self._turns.items()))
            bucket = _next_bucket(client, buckets)
            if (due := bucket.due(rules)) <= now:
                return self._fill(bucket, client, rules.max_batch)
            self._end_turns(bucket, client)
            if due < math.inf:
                heapq.heappush(self._alarms, (due, next(self._alarm_numbers), bucket))
        return []

    def deadline(self) -> float:
        """When to call `take` again, after it has returned nothing."""
        while self._alarms:
            due, _, bucket = self._alarms[0]
            if bucket.lines:
                return due
            heapq.heappop(self._alarms)
        return math.inf

    def _take_all_new(self) -> list[Span]:
        """The quick path: all new calls as one batch. Returns nothing if their buckets differ."""
        bucket = self._new[0].bucket
        spans = []
        for message in self._new:
            if message.bucket != bucket:
                return []
            spans.append((message, message.taken, message.rows))
        for message in self._new:
            message.taken = message.rows
        self._new = []
        self.rows = 0
        return spans

    def _sort_new(self) -> None:
        for message in self._new:
            if message.bucket not in self._buckets:
                self._buckets[message.bucket] = _Bucket(message.bucket)
            bucket = self._buckets[message.bucket]
            bucket.rows += message.rows - message.taken
            line = bucket.lines.setdefault(message.session, OrderedDict())
            line[message] = None
            if message.due:
                line.move_to_end(message, last=False)
            self._give_turns(bucket, message.session)
        self._new = []

    def _wake(self, rules: Batching, now: float) -> None:
        """Give turns back to the buckets whose time is up, or to all if the rules have changed."""
        woken = []
        if (rules.min_batch, rules.max_wait) != self._held_back_by:
            self._held_back_by = rules.min_batch, rules.max_wait
            woken = list(self._buckets.values())
            self._alarms = []
        while self._alarms and self._alarms[0][0] <= now:
            _, _, bucket = heapq.heappop(self._alarms)
            woken.append(bucket)
        for bucket in woken:
            for client in bucket.lines:
                self._give_turns(bucket, client)

    def _fill(self, bucket: _Bucket, first: Session, room: int) -> list[Span]:
        """Take up to `room` rows, client by client. A client that is served goes to the back."""
        spans = []
        bucket.lines.move_to_end(first, last=False)
        while room and bucket.lines:
            client, line = next(iter(bucket.lines.items()))
            before = room
            while room and line:
                message = next(iter(line))
                count = min(room, message.rows - message.taken)
                spans.append((message, message.taken, message.taken + count))
                message.taken += count
                room -= count
                if message.taken == message.rows:
                    del line[message]
            self._give_turns(bucket, client)
            self._turns.move_to_end(client)
            self._turns[client].move_to_end(bucket)
            bucket.lines.move_to_end(client)
            self._on_removed(bucket, client, before - room)
        return spans

    def _on_removed(self, bucket: _Bucket, client: Session, removed: int) -> None:
        bucket.rows -= removed
        self.rows -= removed
        if not bucket.lines[client]:
            del bucket.lines[client]
            self._end_turns(bucket, client)
        if not bucket.lines:
            del self._buckets[bucket.name]

    def _give_turns(self, bucket: _Bucket, client: Session) -> None:
        self._turns.setdefault(client, OrderedDict())[bucket] = None

    def _end_turns(self, bucket: _Bucket, client: Session) -> None:
        if buckets := self._turns.get(client):
            buckets.pop(bucket, None)
            if not buckets:
                del self._turns[client]


def _next_bucket(client: Session, buckets: Iterable[_Bucket]) -> _Bucket:
    """The bucket whose turn it is. Large answers must not all grow at once, so they go first."""
    if client.must_finish_an_answer():
        return max(buckets, key=lambda bucket: next(iter(bucket.lines[client])).answered_bytes)
    return next(iter(buckets))
