"""Which waiting rows make the next batch."""

import math
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from asyncrl.errors import ConfigError

T = TypeVar("T")


@dataclass(frozen=True)
class Batching:
    max_batch: int = 256
    min_batch: int = 1
    max_wait: float | None = None

    def __post_init__(self) -> None:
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


@dataclass(eq=False, slots=True)
class Waiting(Generic[T]):
    """The rows of one message. Only rows of one `bucket` can share a batch."""

    owner: T
    client: Hashable
    bucket: Hashable
    size: int
    arrived: float
    """-inf for rows that `min_batch` must not hold back."""
    taken: int = 0


class Span(NamedTuple, Generic[T]):
    owner: T
    start: int
    stop: int


class Backlog(Generic[T]):
    """The waiting rows of one key. Clients take turns, and so do each client's buckets."""

    def __init__(self) -> None:
        self._clients: dict[Hashable, dict[Hashable, deque[Waiting[T]]]] = {}
        self._rows: Counter[Hashable] = Counter()

    def rows(self) -> int:
        return self._rows.total()

    def add(self, waiting: Waiting[T]) -> None:
        buckets = self._clients.setdefault(waiting.client, {})
        buckets.setdefault(waiting.bucket, deque()).append(waiting)
        self._rows[waiting.bucket] += waiting.size - waiting.taken

    def discard(self, waiting: Waiting[T]) -> None:
        line = self._clients.get(waiting.client, {}).get(waiting.bucket, deque())
        if waiting in line:
            line.remove(waiting)
            self._tidy(waiting.client, waiting.bucket, waiting.size - waiting.taken)

    def take(self, rules: Batching, now: float) -> list[Span[T]]:
        """Remove and return the next batch, which is empty if none may start yet."""
        for first, buckets in self._clients.items():
            for bucket in buckets:
                if self._due(bucket, rules) <= now:
                    return self._fill(first, bucket, rules.max_batch)
        return []

    def deadline(self, rules: Batching) -> float:
        """When a batch may start if no more rows come."""
        return min((self._due(bucket, rules) for bucket in self._rows), default=math.inf)

    def _due(self, bucket: Hashable, rules: Batching) -> float:
        if rules.min_batch == 1 or self._rows[bucket] >= rules.min_batch:
            return -math.inf
        lines = (buckets[bucket] for buckets in self._clients.values() if bucket in buckets)
        oldest = min(waiting.arrived for line in lines for waiting in line)
        return oldest if oldest == -math.inf else oldest + (rules.max_wait or 0.0)

    def _fill(self, first: Hashable, bucket: Hashable, room: int) -> list[Span[T]]:
        spans = []
        others = [c for c, buckets in self._clients.items() if c != first and bucket in buckets]
        for client in [first, *others]:
            # Popping and putting back sends the client, and its bucket, to the end of the line.
            buckets = self._clients[client] = self._clients.pop(client)
            line = buckets[bucket] = buckets.pop(bucket)
            before = room
            while line and room:
                waiting = line[0]
                count = min(room, waiting.size - waiting.taken)
                spans.append(Span(waiting.owner, waiting.taken, waiting.taken + count))
                waiting.taken += count
                room -= count
                if waiting.taken == waiting.size:
                    line.popleft()
            self._tidy(client, bucket, before - room)
            if not room:
                break
        return spans

    def _tidy(self, client: Hashable, bucket: Hashable, removed: int) -> None:
        self._rows[bucket] -= removed
        if not self._rows[bucket]:
            del self._rows[bucket]
        if not self._clients[client][bucket]:
            del self._clients[client][bucket]
        if not self._clients[client]:
            del self._clients[client]


def halve(spans: list[Span[T]]) -> tuple[list[Span[T]], list[Span[T]]]:
    """Split a batch of two or more rows, between messages while there are several."""
    if len(spans) > 1:
        return spans[: len(spans) // 2], spans[len(spans) // 2 :]
    owner, start, stop = spans[0]
    middle = (start + stop) // 2
    return [Span(owner, start, middle)], [Span(owner, middle, stop)]
