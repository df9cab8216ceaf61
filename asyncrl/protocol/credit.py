"""Credit: how much a client may have unanswered. Client and server keep the same account.

The account is kept for each *lane*: one kind of request to one name, such as `queue.put` to
"episodes". A request takes credit when it is sent, and gives it back when the client has its reply.
A lane that has no credit left holds back only its own requests, so puts that wait for a full queue
cannot block the get that would make room.
"""

from collections.abc import Callable
from typing import TypeAlias

from asyncrl.protocol.messages import Op

Lane: TypeAlias = tuple[str, str]
"""`(op, name)`. It is a plain tuple, since every message looks its lane up several times."""

_REQUEST_BYTES = 1024  # what the server spends on a request besides its body
_MOST_REQUESTS = {Op.WEIGHTS.value: 4, Op.REPLAY_SAMPLE.value: 256}
"""These are limited by number too, because the requests are small and their replies large."""


class Credit:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used: dict[Lane, tuple[int, int]] = {}
        """The number of requests, and their bytes, for each lane that has any."""

    def take(self, lane: Lane, size: int, always_admitted: Callable[[str], int]) -> bool:
        """Take credit for one more request. Returns False if the request must wait.

        The first `always_admitted(name)` requests always go, whatever their size, so that a batch
        can reach its `min_batch`.
        """
        requests, used = self.used.get(lane, (0, 0))
        if requests:
            if requests >= _MOST_REQUESTS.get(lane[0], requests + 1):
                return False
            if used >= self.budget and requests >= always_admitted(lane[1]):
                return False
        self.used[lane] = requests + 1, used + size + _REQUEST_BYTES
        return True

    def give_back(self, lane: Lane, size: int) -> None:
        requests, used = self.used.pop(lane)
        if requests > 1:
            self.used[lane] = requests - 1, used - size - _REQUEST_BYTES
