"""A bounded first-in, first-out queue whose items survive a cancelled or dead reader."""

import asyncio
import heapq
import itertools
from collections import OrderedDict

from asyncrl.errors import ConfigError, RequestError
from asyncrl.nests.nest import Nest
from asyncrl.protocol.server_session import Request

_Entry = tuple[int, Nest]
"""An item, after its place in the order of arrival."""


class Queue:
    def __init__(self, name: str, capacity: int) -> None:
        if not isinstance(capacity, int) or capacity < 1:
            raise ConfigError(f"a queue's capacity must be a positive integer, not {capacity!r}")
        self._name = name
        self._capacity = capacity
        self._places = itertools.count()
        self._items: list[_Entry] = []  # a heap, so that returned items get their places back
        self._reserved = 0
        self._puts: OrderedDict[asyncio.Future[Nest], Request] = OrderedDict()
        self._gets: OrderedDict[asyncio.Future[Nest], Request] = OrderedDict()

    def stats(self) -> dict[str, int]:
        return {
            "size": len(self._items),
            "reserved": self._reserved,
            "capacity": self._capacity,
            "waiting_puts": len(self._puts),
            "waiting_gets": len(self._gets),
        }

    def put(self, request: Request) -> asyncio.Future[Nest]:
        return self._wait(self._puts, request)

    def get(self, request: Request) -> asyncio.Future[Nest]:
        count = request.body
        if type(count) is not int or not 0 <= count <= self._capacity:
            raise RequestError(
                f"cannot get {count!r} items at once from {self._name!r}, "
                f"whose capacity is {self._capacity}"
            )
        return self._wait(self._gets, request)

    def _wait(
        self, line: OrderedDict[asyncio.Future[Nest], Request], request: Request
    ) -> asyncio.Future[Nest]:
        def leave(future: asyncio.Future[Nest]) -> None:
            if line.pop(future, None):
                self._advance()

        future = asyncio.get_running_loop().create_future()
        line[future] = request
        self._advance()
        if not future.done():
            future.add_done_callback(leave)
        return future

    def _advance(self) -> None:
        while self._puts and len(self._items) + self._reserved < self._capacity:
            future, request = self._puts.popitem(last=False)
            if not future.done():
                heapq.heappush(self._items, (next(self._places), request.body))
                future.set_result(None)
        while self._gets:
            future, request = next(iter(self._gets.items()))
            if not future.done():
                if request.body > len(self._items):
                    break
                future.set_result(self._reserve(request))
            del self._gets[future]

    def _reserve(self, request: Request) -> list[Nest]:
        entries = [heapq.heappop(self._items) for _ in range(request.body)]
        self._reserved += len(entries)

        def settle(confirmed: bool) -> None:
            self._reserved -= len(entries)
            for entry in [] if confirmed else entries:
                heapq.heappush(self._items, entry)
            self._advance()

        request.hold(settle)
        return [item for _, item in entries]
