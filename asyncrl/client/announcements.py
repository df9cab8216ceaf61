"""Receiving a server's announcements of new versions and tasks.

Announcements are only hints. Any of them can be lost, so readers also ask the server each second.
"""

import asyncio
import contextlib
from collections.abc import Iterator

from asyncrl.client.connection import Connection
from asyncrl.errors import RequestError
from asyncrl.nests.codec import Frames, decode
from asyncrl.protocol.messages import topic
from asyncrl.transport import Subscription, subscribe

_RECHECK_SECONDS = 1.0


class Watch:
    """One reader's subscription to a topic. It keeps only the newest announcement."""

    def __init__(self) -> None:
        self._number: int | None = None
        self._changed = asyncio.Event()

    def tell(self, number: int | None) -> None:
        self._number = number
        self._changed.set()

    async def next(self) -> int | None:
        """The next announced number, or None when the reader should ask the server itself."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RECHECK_SECONDS):
                await self._changed.wait()
        self._changed.clear()
        number = self._number
        self._number = None
        return number


class Announcements:
    """One SUB socket to one server. It is opened on first use, and again after a restart."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._watches: dict[bytes, dict[Watch, None]] = {}
        self._subscriber: Subscription | None = None
        self._epoch: str | None = None

    @contextlib.contextmanager
    def watch(self, service: str, name: str) -> Iterator[Watch]:
        subject = topic(service, name)
        watch = Watch()
        if subject not in self._watches and self._subscriber:
            self._subscriber.subscribe(subject)
        self._watches.setdefault(subject, {})[watch] = None
        self.refresh()
        try:
            yield watch
        finally:
            del self._watches[subject][watch]

    def refresh(self) -> None:
        """Subscribe again if the server has restarted, and tell each reader to ask the server."""
        epoch = None if self._connection.lost else self._connection.terms.epoch
        if epoch == self._epoch or not self._watches:
            return
        if self._subscriber:
            self._subscriber.close()
        self._epoch = epoch
        self._subscriber = None
        if epoch:
            connection = self._connection
            self._subscriber = subscribe(connection.broadcast, connection.keys, self._receive)
        for subject, watches in self._watches.items():
            if self._subscriber:
                self._subscriber.subscribe(subject)
            for watch in watches:
                watch.tell(None)

    def _receive(self, frames: Frames) -> None:
        with contextlib.suppress(RequestError):
            match decode(frames[1:]):
                case [self._epoch, int(number)]:
                    for watch in self._watches.get(bytes(frames[0]), ()):
                        watch.tell(number)
