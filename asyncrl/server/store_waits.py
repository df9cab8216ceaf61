"""The waits on one key of the store, and which of them a new value meets.

Thousands of actors may wait on one key, so a write must not test each wait. Waits with `at_least`
are in a heap, by their threshold. All others are grouped by their condition, and a write tests each
distinct condition once.
"""

import heapq
import itertools
from collections.abc import Hashable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from asyncrl.nests.codec import pack
from asyncrl.nests.nest import Nest

T = TypeVar("T", bound=Hashable)
Condition = Mapping[str, Nest]
"""It has `equals` or `at_least`, or is empty if the key need only exist."""


class _Threshold(NamedTuple, Generic[T]):
    at_least: float
    number: int
    """Breaks ties, so that waiters are never compared."""
    waiter: T


class _Group(NamedTuple, Generic[T]):
    condition: Condition
    waiters: dict[T, None]


class Waits(Generic[T]):
    def __init__(self) -> None:
        self._group_of: dict[T, bytes | None] = {}
        """Every waiter, with its packed condition, or None if it is in the heap."""
        self._groups: dict[bytes, _Group[T]] = {}
        self._heap: list[_Threshold[T]] = []
        """The `at_least` waits. Waiters that have left stay in the heap until it is rebuilt."""
        self._numbers = itertools.count()

    def __len__(self) -> int:
        return len(self._group_of)

    def add(self, waiter: T, condition: Condition) -> None:
        threshold = None if "equals" in condition else condition.get("at_least")
        if threshold is not None and threshold == threshold:  # NaN would break the heap's order.
            self._group_of[waiter] = None
            heapq.heappush(self._heap, _Threshold(_exact(threshold), next(self._numbers), waiter))
        else:
            packed = self._group_of[waiter] = pack(condition)
            self._groups.setdefault(packed, _Group(condition, {})).waiters[waiter] = None

    def discard(self, waiter: T) -> None:
        if packed := self._group_of.pop(waiter, None):
            del self._groups[packed].waiters[waiter]
            if not self._groups[packed].waiters:
                del self._groups[packed]
        elif len(self._heap) > 2 * len(self) + 64:
            self._heap = [one for one in self._heap if one.waiter in self._group_of]
            heapq.heapify(self._heap)

    def pop_met(self, value: Nest) -> list[T]:
        """Remove and return the waiters whose condition holds for this value."""
        met: list[T] = []
        for group in self._groups.values():
            if is_met(group.condition, value):
                met += group.waiters
        while self._heap and is_number(value) and self._heap[0].at_least <= _exact(value):
            if (waiter := heapq.heappop(self._heap).waiter) in self._group_of:
                met.append(waiter)
        for waiter in met:
            self.discard(waiter)
        return met


def is_met(condition: Condition, value: Nest) -> bool:
    if "equals" in condition:
        return _same(value, condition["equals"])
    if "at_least" in condition:
        return is_number(value) and _exact(value) >= _exact(condition["at_least"])
    return True


def is_number(value: object) -> bool:
    is_duration = isinstance(value, np.timedelta64)  # which NumPy counts as an integer
    return isinstance(value, int | float | np.integer | np.floating) and not is_duration


def _exact(number: Any) -> Any:
    """Convert to a Python number. Comparing a NumPy number with a huge integer overflows."""
    if isinstance(number, np.floating):
        return float(number)  # `item` would leave a long double as it is.
    return number.item() if isinstance(number, np.generic) else number


def _same(left: Nest, right: Nest) -> bool:
    """Compare two nests by value. Values that NumPy cannot compare are not the same."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_same(left[key], right[key]) for key in left)
    if isinstance(left, tuple | list) and isinstance(right, tuple | list):
        return len(left) == len(right) and all(map(_same, left, right))
    if isinstance(left, np.ndarray | np.generic) or isinstance(right, np.ndarray | np.generic):
        try:
            return np.array_equal(left, right)
        except (TypeError, ValueError, OverflowError):
            return False
    return bool(left == right)
