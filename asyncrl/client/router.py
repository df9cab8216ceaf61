"""A client's servers: which of them gets each request."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from asyncrl.client.connection import Connection, Pending
from asyncrl.client.requests import request
from asyncrl.errors import Disconnected, Error, unknown_name
from asyncrl.nests.codec import Frames
from asyncrl.nests.nest import Nest
from asyncrl.protocol.messages import Entry, Op
from asyncrl.transport.addresses import Address
from asyncrl.transport.secret import Keys


@dataclass(eq=False, slots=True)
class Flight:
    """Rows on their way to any server that binds their key."""

    key: str
    body: Frames
    rows: int
    done: Callable[[Nest, Error | None], object]
    tied: bool


class Router:
    def __init__(self, addresses: list[Address], keys: Keys | None, timeout: float) -> None:
        self.connections = [Connection(a, keys, timeout, self._on_change) for a in addresses]
        self.first = self.connections[0]
        self.preferred: Connection | None = None
        """Gets all the model calls that it can take, whatever its load."""
        self.entries: dict[str, Entry | None] = {}
        """Every server's names. Where several have one, the first has the say."""
        self.seen: Counter[str] = Counter()
        """The newest version of each key that this client has published or seen."""
        self.on_change: list[Callable[[], None]] = []
        self._epoch: str | None = None
        self._flights: dict[Flight, tuple[Connection, Pending]] = {}
        self._load: Counter[Connection] = Counter()
        self._turn = 0

    def open(self) -> None:
        for connection in self.connections:
            connection.open()

    async def close(self) -> None:
        await asyncio.gather(*(connection.close() for connection in self.connections))

    def saw(self, key: str, version: int) -> None:
        self.seen[key] = max(self.seen[key], version)

    async def locate(self, name: str) -> Entry | None:
        """Look a name up, asking the servers again before refusing it."""
        if name not in self.entries:
            # A changed catalog is pushed at once, so it is here by the time that any reply is.
            asks = [asyncio.create_task(request(c, Op.DESCRIBE)) for c in self.connections]
            try:
                for ask in asyncio.as_completed(asks):
                    with contextlib.suppress(Disconnected):
                        await ask
                    if name in self.entries:
                        break
            finally:
                for ask in asks:
                    ask.cancel()
                outcomes = await asyncio.gather(*asks, return_exceptions=True)
            if name not in self.entries:
                if isinstance(outcomes[0], Disconnected):
                    raise outcomes[0]
                addresses = " or ".join(str(c.address) for c in self.connections)
                raise unknown_name("model or function", name, addresses, self.entries)
        return self.entries[name]

    def home(self, name: str) -> Connection:
        """The server that holds a key's weights and pins, or that runs a function."""
        having = [c for c in self.connections if name in c.catalog] or [self.first]
        return min(having, key=lambda c: bool((e := c.catalog.get(name)) and e["replica"]))

    def launch(self, flight: Flight) -> None:
        connection = self._pick(flight.key) or self.home(flight.key)

        def done(result: Nest, error: Error | None) -> None:
            self._land(flight)
            flight.done(result, error)

        tied = flight.tied and connection is self.home(flight.key)
        pending = Pending(Op.INFER, flight.key, flight.body, done, tied)
        self._flights[flight] = connection, pending
        self._load[connection] += flight.rows
        connection.submit(pending)

    def abort(self, flight: Flight) -> None:
        if flight in self._flights:
            connection, pending = self._land(flight)
            connection.cancel(pending)

    def _land(self, flight: Flight) -> tuple[Connection, Pending]:
        connection, pending = self._flights.pop(flight)
        self._load[connection] -= flight.rows
        return connection, pending

    def _pick(self, key: str) -> Connection | None:
        """The server with the fewest of our rows. Equals take turns."""
        if len(self.connections) == 1:
            return self.first if self.first.responsive else None
        able = [
            c for c in self.connections if c.responsive and (e := c.catalog.get(key)) and e["ready"]
        ]
        if not able or self.preferred in able:
            return self.preferred if able else None
        self._turn += 1
        start = self._turn % len(able)
        return min(able[start:] + able[:start], key=self._load.__getitem__)

    def _on_change(self) -> None:
        self.entries = {}
        for connection in reversed(self.connections):
            self.entries.update(connection.catalog)
        if self.first.epoch != self._epoch:
            self._epoch = self.first.epoch
            self.seen.clear()
        for flight, (connection, _) in list(self._flights.items()):
            if flight in self._flights and not connection.responsive and self._pick(flight.key):
                self.abort(flight)
                self.launch(flight)
        for callback in self.on_change:
            callback()
