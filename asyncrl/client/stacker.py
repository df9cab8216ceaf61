"""The first level of batching: one key's calls of one loop tick travel as few messages."""

import asyncio
import weakref
from typing import Any, NamedTuple

from asyncrl.client.requests import resolve
from asyncrl.client.router import Flight, Router
from asyncrl.errors import Error, RequestError, from_failure
from asyncrl.nests.codec import encode
from asyncrl.nests.nest import Nest, size_of
from asyncrl.nests.rows import Layout, assemble, unstack
from asyncrl.protocol.messages import EVERY_METHOD, Entry, Form, Infer, Part
from asyncrl.protocol.stream import PIECE_BYTES

LISTED = Form.LISTED
"""In place of a layout: the row is a whole `(args, kwargs)`, for a method with `collate`."""

_SMALLEST_SHARE = 16  # rows; for fewer, a second message costs more than its overlap gains
_PEAK_MESSAGES = 32  # how long the number of callers is remembered


class Route(NamedTuple):
    """What the rows of a message have in common, besides their layout."""

    method: str = "forward"
    options: bytes = b""
    version: int | None = None
    stamped: bool = False


class _Group:
    __slots__ = ("abandoned", "flight", "futures", "room", "rows")

    def __init__(self, room: int) -> None:
        self.room = room
        self.rows: list[Any] = []
        self.futures: list[asyncio.Future[Nest]] = []
        self.abandoned = 0
        self.flight: Flight | None = None


class Stacker:
    """A group leaves at the end of the tick, or as soon as it has half of the callers.

    If they all travelled together, this process would sleep while the model ran, and the model
    would sleep while this process stepped.
    """

    def __init__(self, key: str, router: Router) -> None:
        self.key = key
        self.router = router
        self.entry: Entry | None = None
        self.depth = 0
        self.stacks_all = False
        self._loop = asyncio.get_running_loop()
        self._open: dict[tuple[Route, Layout], _Group] = {}
        self._last: tuple[Route, Layout, _Group] | None = None
        """The open group that got the last row. Comparing with it is cheaper than a look-up."""
        self._flush_scheduled = False
        self._in_flight = 0
        self._peak = self._former_peak = self._messages = 0
        self._offenders: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._any_offenders = False
        self.refresh()
        router.on_change.append(self.refresh)

    def refresh(self) -> None:
        self.entry = self.router.entries.get(self.key)
        self.stacks_all = self.entry is not None and not self.entry["collated"]
        self.depth = self.router.first.limits.nest_depth + 2  # with the arguments' own containers

    def stacks(self, method: str) -> bool:
        """Whether the method is known to take stacked rows."""
        if self.entry is None:
            return False
        collated = self.entry["collated"]
        return not collated or (method not in collated and EVERY_METHOD not in collated)

    async def locate(self) -> None:
        if await self.router.locate(self.key) is None:
            raise RequestError(f"{self.key!r} is an exposed function; use client.call")

    async def submit(self, route: Route, layout: Layout, row: Any) -> Nest:
        """This runs once for each call, so every line of it shows in the benchmarks."""
        future: asyncio.Future[Nest] = asyncio.Future(loop=self._loop)
        if self._any_offenders and self._pardon():
            group = _Group(1)
            group.rows, group.futures = [row], [future]
            self._send(route, layout, group, apart=True)
        else:
            if (last := self._last) and last[0] is route and last[1] == layout:
                group = last[2]
            else:
                group = self._open.get((route, layout)) or self._start(route, layout, row)
                self._last = route, layout, group
            group.rows.append(row)
            group.futures.append(future)
            if len(group.rows) >= group.room:
                self._send(route, layout, self._open.pop((route, layout)))
        try:
            return await future
        except asyncio.CancelledError:
            self._abandon(group)
            raise
        except Error:
            if task := asyncio.current_task():
                self._offenders.add(task)
                self._any_offenders = True
            raise

    async def submit_whole(self, route: Route, batch: Nest, count: int) -> list[Part]:
        """Send the rows of one `many`."""
        future = self._loop.create_future()
        call = self._infer(route, Form.STACKED, count, batch, whole=True)
        body = encode(call, copy=False)
        tied = route.version is not None
        flight = Flight(self.key, body, count, lambda *reply: resolve(future, *reply), tied)
        self.router.launch(flight)
        try:
            parts = [Part(*part) for part in await future]
        finally:
            self.router.abort(flight)
        if parts[-1].form == Form.FAILED:
            raise from_failure(parts[-1].rows)
        self._saw(call, parts[0].version)
        return parts

    def _pardon(self) -> bool:
        """Whether this task's last row failed. Splitting a batch to find it cost everyone."""
        task = asyncio.current_task()
        offended = task in self._offenders
        if task and offended:
            self._offenders.discard(task)
        self._any_offenders = bool(self._offenders)
        return offended

    def _start(self, route: Route, layout: Layout, row: Any) -> _Group:
        share = max(_SMALLEST_SHARE, (max(self._peak, self._former_peak) + 1) // 2)
        budget = min(PIECE_BYTES, self.router.first.limits.message_bytes // 2)
        fitting = budget // (size_of(row) + 64)
        room = min(share, fitting, self.entry["max_batch"] if self.entry else share)
        self._open[route, layout] = group = _Group(room)
        if not self._flush_scheduled:
            self._flush_scheduled = True
            self._loop.call_soon(self._flush)
        return group

    def _flush(self) -> None:
        self._flush_scheduled = False
        groups, self._open = self._open, {}
        for (route, layout), group in groups.items():
            self._send(route, layout, group)

    def _send(self, route: Route, layout: Layout, group: _Group, apart: bool = False) -> None:
        self._last, count = None, len(group.rows)
        if group.abandoned == count:
            return
        self._count(count)
        rows, group.rows = group.rows, []

        def done(parts: Nest, error: Error | None) -> None:
            self._in_flight -= count
            group.flight = None
            if error is None:
                self._deliver(call, route.stamped, group.futures, parts)
                return
            for future in group.futures:
                resolve(future, None, type(error)(*error.args))

        if layout is LISTED:
            call = self._infer(route, Form.LISTED, count, rows, apart=apart)
        else:
            batch = assemble(layout, rows)
            if not isinstance(batch, tuple):  # The layout was that of a lone array argument.
                batch = (batch,), {}
            call = self._infer(route, Form.STACKED, count, batch, apart=apart)
        tied = route.version is not None
        group.flight = Flight(self.key, encode(call, copy=False), count, done, tied)
        self.router.launch(group.flight)

    def _count(self, rows: int) -> None:
        self._in_flight += rows
        self._peak = max(self._peak, self._in_flight)
        self._messages += 1
        if self._messages % _PEAK_MESSAGES == 0:
            self._former_peak, self._peak = self._peak, 0

    def _infer(
        self,
        route: Route,
        form: str,
        size: int,
        rows: Nest,
        whole: bool = False,
        apart: bool = False,
    ) -> Infer:
        floor = self.router.seen[self.key]
        return Infer(
            route.method, route.options, route.version, floor, whole, apart, form, size, rows
        )

    def _saw(self, call: Infer, version: int) -> None:
        if call.version is None and version < call.floor:
            self.router.seen[self.key] = version  # Only a restarted server goes back.
        else:
            self.router.saw(self.key, version)

    def _deliver(
        self, call: Infer, stamped: bool, futures: list[asyncio.Future[Nest]], parts: Nest
    ) -> None:
        done = 0
        for count, version, form, rows in parts:
            mine, done = futures[done : done + count], done + count
            if form == Form.FAILED:
                for future in mine:
                    resolve(future, None, from_failure(rows))
                continue
            self._saw(call, version)
            results = rows if form == Form.LISTED else unstack(rows, count)
            if stamped:
                results = [(result, version) for result in results]
            for future, result in zip(mine, results, strict=True):
                if not future.done():
                    future.set_result(result)

    def _abandon(self, group: _Group) -> None:
        group.abandoned += 1
        if group.flight and group.abandoned == len(group.futures):
            self.router.abort(group.flight)
            self._in_flight -= group.flight.rows
            group.flight = None
