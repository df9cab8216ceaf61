"""Which batches are so quick that handing them to a thread would cost more than running them."""

from collections.abc import Hashable

_QUICK_SECONDS = 0.001
_PROOF = 100  # quick batches of one kind, without a slow one
_LONGEST_PROOF = 100_000


class Pace:
    """One slow batch sends the model back to its thread, and a very slow one does so for longer."""

    def __init__(self) -> None:
        self._kind: Hashable = None
        self._streak = self._most_rows = 0
        self._proof = _PROOF

    def is_quick(self, kind: Hashable, rows: int) -> bool:
        return self._streak >= self._proof and rows <= self._most_rows and kind == self._kind

    def note(self, kind: Hashable, rows: int, seconds: float) -> None:
        if seconds > 20 * _QUICK_SECONDS and self.is_quick(kind, rows):
            self._proof = min(10 * self._proof, _LONGEST_PROOF)
        if kind != self._kind or (seconds > 3 * _QUICK_SECONDS and rows <= self._most_rows):
            self._kind, self._streak, self._most_rows = kind, 0, 0
        elif seconds < _QUICK_SECONDS:
            self._streak += 1
            self._most_rows = max(self._most_rows, rows)
