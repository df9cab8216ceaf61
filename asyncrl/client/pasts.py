"""`Past`, and how a server learns which pasts a client still has.

A `Past` is a ticket: a number that the client has chosen, on one key of one server. When a `Past`
is garbage, its number goes to that server with the next call, or alone if no call comes soon.

A message refers to the pasts of its rows until the server has replied to it. So the server never
hears that a ticket is dropped before it has finished the call that makes or uses the ticket.
"""

import itertools
from collections import deque
from typing import NoReturn, Self

from asyncrl.client.connection import Connection
from asyncrl.concurrency.clocks import Ticker
from asyncrl.errors import RequestError
from asyncrl.nests.codec import encode
from asyncrl.protocol.frames import MOST_DROPPED, NO_PAST, pack_tickets
from asyncrl.protocol.messages import Op
from asyncrl.protocol.pending import Pending

_DROP_SECONDS = 0.05
_numbers = itertools.count(NO_PAST + 1)


class Past:
    """The steps of an episode so far, which the server keeps for as long as this is referenced.

    It never changes. Each call that is given one returns a new one, so it may be used many times.
    """

    __slots__ = ("__weakref__", "_holder", "_number")
    _instead_of_travelling = "give it to a model call as the keyword past="

    def __init__(self, holder: "Holder") -> None:
        self._number = next(_numbers)
        self._holder = holder

    def __del__(self) -> None:
        if hasattr(self, "_holder"):  # Ctrl-C may have cut `__init__` short.
            self._holder.dropped.append(self._number)

    def __repr__(self) -> str:
        return f"<Past {self._number} of {self._holder.key!r} on {self._holder.connection.address}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Past cannot be pickled: only the client that made it can use it")


def has_a_past(value: object) -> bool:
    """Whether the value is a `Past`, or a list with one."""
    return Past in map(type, value if isinstance(value, list | tuple) else [value])


class Holder:
    """One key of one server, as the place of some of this client's pasts."""

    def __init__(self, key: str, connection: Connection) -> None:
        self.key = key
        self.connection = connection
        self.dropped: deque[int] = deque()
        """Numbers that the server has yet to hear of. Any thread may add to it."""
        self.is_idle = True
        """Whether no call has left since the last look."""

    def send_dropped(self) -> None:
        """Send the numbers that calls are not taking along."""
        entry = self.connection.terms.catalog.get(self.key)
        is_needed = self.is_idle or len(self.dropped) > MOST_DROPPED
        if is_needed and entry and entry.history and self.connection.calls.responsive:
            for _ in range(0, len(self.dropped), MOST_DROPPED):
                tickets = Tickets(self, [])
                pending = Pending(Op.DROP, self.key, encode(tickets.packed), lambda *_: None)
                pending.tickets = tickets
                self.connection.submit(pending)
        self.is_idle = True


class Tickets:
    """What one message says of pasts. `pasts` has each row's old one, and then its new one."""

    def __init__(self, holder: Holder, pasts: list[Past | None]) -> None:
        self.holder = holder
        self._pasts = pasts
        count = min(len(holder.dropped), MOST_DROPPED + len(pasts) // 2)
        self._dropped = [holder.dropped.popleft() for _ in range(count)]
        numbers = [NO_PAST if past is None else past._number for past in pasts]
        self.packed = pack_tickets(numbers + self._dropped)
        holder.is_idle = False

    def on_reply(self, is_refused: bool) -> None:
        self._pasts.clear()
        if not is_refused:
            self._dropped = []

    def __del__(self) -> None:
        """If the server may not have read the message, a later one tells it again."""
        self.holder.dropped.extend(self._dropped)


class Holders:
    """All the holders of one client."""

    def __init__(self) -> None:
        self._holders: dict[tuple[str, Connection], Holder] = {}
        self._ticker: Ticker | None = None

    def at(self, key: str, connection: Connection) -> Holder:
        if (key, connection) not in self._holders:
            self._holders[key, connection] = Holder(key, connection)
            if not (self._ticker or connection.lost):
                self._ticker = Ticker(_DROP_SECONDS, self._send_dropped)
        return self._holders[key, connection]

    def of(self, key: str, past: object) -> Holder:
        """The holder of a past that a caller has given, which must be of this key and client."""
        if type(past) is not Past:
            raise RequestError(
                f"{key!r} has a History, so past= takes None or the Past of an earlier call, "
                f"not a {type(past).__name__}"
            )
        holder = past._holder
        if holder.key != key:
            raise RequestError(f"a past of {holder.key!r} cannot be used with {key!r}")
        if self._holders.get((key, holder.connection)) is not holder:
            raise RequestError(f"this past of {key!r} belongs to another client")
        return holder

    def close(self) -> None:
        if self._ticker:
            self._ticker.stop()

    def _send_dropped(self) -> None:
        for holder in self._holders.values():
            holder.send_dropped()
