"""A handle to a queue."""

import contextlib
import operator
from collections.abc import AsyncIterator

from asyncrl.client.connection import Connection
from asyncrl.client.requests import Reply, exchange, refuse, request
from asyncrl.errors import RequestError, SessionLost
from asyncrl.nests.codec import Frames, encode
from asyncrl.nests.nest import Nest
from asyncrl.protocol.bodies import QueueFill
from asyncrl.protocol.messages import Op
from asyncrl.protocol.pending import Pending


class QueueHandle:
    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._name = name

    def put(self, item: Nest) -> Reply[None]:
        """Add an item, waiting while the queue is full."""
        return request(self._connection, Op.QUEUE_PUT, self._name, item)

    async def get(self) -> Nest:
        """Take the oldest item. If this is cancelled, the item stays at the front."""
        return (await self.get_many(1))[0]

    async def get_many(self, n: int) -> list[Nest]:
        """Wait for `n` items, at most the queue's capacity, and take them together."""
        items, _ = await self._receive(Op.QUEUE_GET, n)
        return items

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator["Slot"]:
        """Wait for room for one item, and give the `put` that fills that room.

        Leaving the block without a `put` frees the room, and so does the end of the session.
        """
        _, room = await exchange(self._connection, Op.QUEUE_RESERVE, self._name, encode(None))
        slot = Slot(self._connection, self._name, room)
        try:
            yield slot
        finally:
            slot.close()

    @contextlib.asynccontextmanager
    async def taken(self, n: int) -> AsyncIterator[list[Nest]]:
        """Like `get_many`, but the items' room stays in use until the block ends."""
        items, room = await self._receive(Op.QUEUE_TAKE, n)
        try:
            yield items
        finally:
            self._connection.cancel(room)

    def resize(self, capacity: int) -> Reply[None]:
        """Change the capacity. Nothing is dropped: writers wait until the queue is below it."""
        return request(self._connection, Op.QUEUE_RESIZE, self._name, capacity)

    async def _receive(self, op: Op, n: int) -> tuple[list[Nest], Pending]:
        items, pending = await exchange(self._connection, op, self._name, encode(operator.index(n)))
        self._connection.confirm(pending)
        return items, pending


class Slot:
    """Room in a queue. `await slot(item)` fills it, once, and never waits for room."""

    def __init__(self, connection: Connection, name: str, room: Pending) -> None:
        self._connection = connection
        self._name = name
        self._room = room
        self._generation = connection.bulk.terms.generation
        self._used = self._filled = False

    def __call__(self, item: Nest) -> Reply[None]:
        try:
            return self._fill(encode(QueueFill(self._room.id, item).as_nest()))
        except RequestError as error:
            return refuse(error)

    def close(self) -> None:
        self._used = True
        if not self._filled:
            self._connection.cancel(self._room)

    async def _fill(self, body: Frames) -> None:
        if self._used:
            raise RequestError(f"a slot of {self._name!r} takes one item, inside its block")
        if self._generation != self._connection.bulk.terms.generation:
            raise SessionLost(f"the session has ended, and a slot of {self._name!r} with it")
        self._used = True
        try:
            await exchange(self._connection, Op.QUEUE_FILL, self._name, body, tied=True)
        except RequestError:  # It was refused, so the room is still there.
            self._used = False
            raise
        self._filled = True
