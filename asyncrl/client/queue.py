"""A handle to a queue."""

import operator

from asyncrl.client.connection import Connection
from asyncrl.client.requests import Call, exchange, request
from asyncrl.nests.codec import encode
from asyncrl.nests.nest import Nest
from asyncrl.protocol.messages import Op


class QueueHandle:
    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self._name = name

    def put(self, item: Nest) -> Call[None]:
        """Add an item, waiting while the queue is full."""
        return request(self._connection, Op.QUEUE_PUT, self._name, item)

    async def get(self) -> Nest:
        """Take the oldest item. If this is cancelled, the item stays at the front."""
        return (await self.get_many(1))[0]

    async def get_many(self, n: int) -> list[Nest]:
        """Wait for `n` items, at most the queue's capacity, and take them together."""
        body = encode(operator.index(n))
        items, pending = await exchange(self._connection, Op.QUEUE_GET, self._name, body)
        self._connection.settle(Op.CONFIRM, pending)
        return items
