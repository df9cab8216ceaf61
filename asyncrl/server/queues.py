"""A bounded first-in, first-out queue whose items survive a cancelled or dead reader.

Its capacity is shared by the items that wait, the items that a reader has not yet confirmed, and
room that is *held*: by a slot that has no item yet, or by items that a reader has `taken`.
"""

import asyncio
import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable

from asyncrl.errors import ConfigError, RequestError
from asyncrl.nests.nest import Nest
from asyncrl.protocol.bodies import QueueFill
from asyncrl.protocol.server_session import Request, Session
from asyncrl.protocol.stats import QueueStats

_Entry = tuple[int, Nest]
"""An item's number in the order of arrival, and the item."""
_Line = OrderedDict[asyncio.Future[Nest], tuple[Request, Callable[[Request], Nest]]]
"""The requests that wait, each with the function that serves it when its turn comes."""


class Queue:
    def __init__(self, name: str, capacity: int) -> None:
        if not _is_capacity(capacity):
            raise ConfigError(f"a queue's capacity must be a positive integer, not {capacity!r}")
        self._name = name
        self._capacity = capacity
        self._places = itertools.count()
        self._items: list[_Entry] = []  # a heap, so that returned items get their places back
        self._reserved = 0
        """Items that were handed out, and are not yet confirmed."""
        self._taken = 0
        """Confirmed items whose reader still holds their room."""
        self._slots: set[tuple[Session, int]] = set()
        """The session and the id of each `queue.reserve` that holds room."""
        self._puts: _Line = OrderedDict()
        self._gets: _Line = OrderedDict()

    def stats(self) -> QueueStats:
        return QueueStats(
            size=len(self._items),
            reserved=self._reserved,
            held=len(self._slots) + self._taken,
            capacity=self._capacity,
            waiting_puts=len(self._puts),
            waiting_gets=len(self._gets),
        )

    def put(self, request: Request) -> asyncio.Future[Nest]:
        return self._wait(self._puts, request, lambda put: self._add(put.body))

    def reserve(self, request: Request) -> asyncio.Future[Nest]:
        return self._wait(self._puts, request, self._open_slot)

    def fill(self, request: Request) -> None:
        body = request.read(QueueFill)
        if (request.session, body.slot) not in self._slots:
            raise RequestError(f"the slot of {self._name!r} is filled or freed already")
        self._add(body.item)
        request.session.confirm(body.slot)

    def get(self, request: Request) -> asyncio.Future[Nest]:
        self._check_count(request.body)
        return self._wait(self._gets, request, lambda get: self._hand_out(get, keep_room=False))

    def take(self, request: Request) -> asyncio.Future[Nest]:
        self._check_count(request.body)
        return self._wait(self._gets, request, lambda get: self._hand_out(get, keep_room=True))

    def resize(self, request: Request) -> None:
        capacity = request.body
        if not _is_capacity(capacity):
            raise RequestError(f"a queue's capacity must be a positive integer, not {capacity!r}")
        wanted = max((get.body for get, _ in self._gets.values()), default=0)
        if wanted > capacity:
            raise RequestError(f"a reader of {self._name!r} waits for {wanted} items at once")
        self._capacity = capacity
        self._advance()

    def _check_count(self, count: Nest) -> None:
        if type(count) is not int or not 0 <= count <= self._capacity:
            raise RequestError(
                f"cannot get {count!r} items at once from {self._name!r}, "
                f"whose capacity is {self._capacity}"
            )

    def _wait(
        self, line: _Line, request: Request, serve: Callable[[Request], Nest]
    ) -> asyncio.Future[Nest]:
        def leave(future: asyncio.Future[Nest]) -> None:
            if line.pop(future, None):
                self._advance()

        future = asyncio.get_running_loop().create_future()
        line[future] = request, serve
        self._advance()
        if not future.done():
            future.add_done_callback(leave)
        return future

    def _advance(self) -> None:
        """Serve the puts that now have room, then the gets that now have their items."""
        while self._puts and self._in_use() < self._capacity:
            future, (request, serve) = self._puts.popitem(last=False)
            if not future.done():
                future.set_result(serve(request))
        while self._gets:
            future, (request, serve) = next(iter(self._gets.items()))
            if not future.done():
                if request.body > len(self._items):
                    return
                future.set_result(serve(request))
            del self._gets[future]

    def _in_use(self) -> int:
        return len(self._items) + self._reserved + len(self._slots) + self._taken

    def _add(self, item: Nest) -> None:
        heapq.heappush(self._items, (next(self._places), item))

    def _open_slot(self, request: Request) -> None:
        def close(_filled: bool) -> None:
            self._slots.remove(slot)
            self._advance()

        slot = request.session, request.id
        self._slots.add(slot)
        request.hold(close)

    def _hand_out(self, request: Request, keep_room: bool) -> list[Nest]:
        entries = [heapq.heappop(self._items) for _ in range(request.body)]
        self._reserved += len(entries)

        def settle(confirmed: bool) -> None:
            self._reserved -= len(entries)
            if not confirmed:
                for entry in entries:
                    heapq.heappush(self._items, entry)
            elif keep_room:
                self._hold_room(request, len(entries))
            self._advance()

        request.hold(settle)
        return [item for _, item in entries]

    def _hold_room(self, request: Request, count: int) -> None:
        def free(_: bool) -> None:
            self._taken -= count
            self._advance()

        self._taken += count
        request.hold(free)


def _is_capacity(value: object) -> bool:
    return isinstance(value, int) and value >= 1
