"""A handle to the shared store."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from asyncrl.client.connection import Connection
from asyncrl.client.requests import Reply, refuse, request
from asyncrl.errors import RequestError
from asyncrl.nests.codec import pack
from asyncrl.nests.nest import Nest, snapshot
from asyncrl.protocol.bodies import StoreIncrement, StoreWait
from asyncrl.protocol.messages import Op

_MOST_LANES = 50_000  # A server allows twice as many. Past this, waits share 256 more.


class StoreHandle:
    """Counters, flags and nests under string keys. Each call is atomic."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def get(self, key: str, default: Nest = ...) -> Nest:
        """The key's value. Without a `default`, a missing key is a `KeyError`."""
        found = await self._request(Op.STORE_GET, [key])
        return found[key] if default is ... else found.get(key, default)

    async def get_many(self, keys: Iterable[str]) -> dict[str, Nest]:
        """The keys with their values, all from one moment. A missing key is a `KeyError`."""
        keys = list(keys)
        found = await self._request(Op.STORE_GET, keys)
        return {key: found[key] for key in keys}

    def set(self, key: str, value: Nest) -> Reply[None]:
        return self.update({key: value})

    def update(self, mapping: Mapping[str, Nest]) -> Reply[None]:
        """Set several keys as one step."""
        return self._request(Op.STORE_UPDATE, dict(mapping))

    def increment(self, key: str, amount: float = 1) -> Reply[Any]:
        """Add to a number, which starts from 0, and return the new value."""
        return self._request(Op.STORE_INCREMENT, StoreIncrement(key, amount).as_nest())

    def delete(self, key: str) -> Reply[None]:
        """Remove a key, if it exists."""
        return self._request(Op.STORE_DELETE, key)

    def wait(self, key: str, *, equals: Nest = ..., at_least: float | None = None) -> Reply[Nest]:
        """Wait until the key exists and meets the condition, if any, and return its value."""
        condition = {} if equals is ... else {"equals": equals}
        if at_least is not None:
            if condition:
                return refuse(RequestError("wait takes equals= or at_least=, not both"))
            condition = {"at_least": at_least}
        try:
            body = StoreWait(key, snapshot(condition)).as_nest()
            lane = f"{zlib.crc32(pack(body)):08x}"
        except RequestError as error:
            return refuse(error)
        return self._wait(lane, body)

    async def _wait(self, lane: str, body: Nest) -> Nest:
        """Each condition gets its own credit, so that many waits for one hold up no others."""
        crowded = len(self._connection.bulk.requests.credit.used) > _MOST_LANES
        return await request(self._connection, Op.STORE_WAIT, lane[:2] if crowded else lane, body)

    def _request(self, op: Op, body: Nest) -> Reply[Nest]:
        return request(self._connection, op, "", body)
