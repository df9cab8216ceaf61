"""Credit: how much a client may have unanswered. Client and server keep the same account."""

from typing import TypeAlias

from asyncrl.protocol.messages import Op

Lane: TypeAlias = tuple[str, str]
"""A kind of request and a name. Each lane has its own credit, so none can block another."""

_REQUEST_BYTES = 1024  # what the server spends on a request besides its body
_MOST_REQUESTS = {Op.WEIGHTS.value: 4, Op.REPLAY_SAMPLE.value: 256}
"""Small requests whose large replies are made later, when it is too late to put them off."""


class Credit:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._used: dict[Lane, tuple[int, int]] = {}

    def __len__(self) -> int:
        return len(self._used)

    def allows(self, lane: Lane, at_least: int = 1) -> bool:
        """Whether one more request may go. `at_least` always may, so that a batch can fill."""
        requests, used = self._used.get(lane, (0, 0))
        if requests >= _MOST_REQUESTS.get(lane[0], requests + 1):
            return False
        return used < self.budget or requests < at_least

    def take(self, lane: Lane, size: int) -> None:
        requests, used = self._used.get(lane, (0, 0))
        self._used[lane] = requests + 1, used + size + _REQUEST_BYTES

    def give_back(self, lane: Lane, size: int) -> None:
        requests, used = self._used.pop(lane)
        if requests > 1:
            self._used[lane] = requests - 1, used - size - _REQUEST_BYTES
