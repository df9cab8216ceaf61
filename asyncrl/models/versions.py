"""The versions of one key that are still in use.

Each version is a model of its own, with a count of its holders: the key while it is the newest, and
each pin and batch that uses it. When the count reaches zero the version is freed, and its model is
kept as a *spare* that the next publish loads into.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from asyncrl.errors import RequestError
from asyncrl.models.model import Traits

M = TypeVar("M")


@dataclass(eq=False)
class Version(Generic[M]):
    number: int
    model: M
    holders: int = 0
    traits: Traits = field(init=False)

    def __post_init__(self) -> None:
        self.traits = Traits.of(self.model)


class Versions(Generic[M]):
    """A version lives while it is the newest, or while a pin or a batch holds it."""

    def __init__(self, key: str, bound: M, max_pinned: int) -> None:
        self._key = key
        self._max_pinned = max_pinned
        self.newest = Version(0, bound, holders=1)
        self._bound: Version[M] | None = self.newest
        self._live = {0: self.newest}
        self._pins: Counter[Version[M]] = Counter()
        self._spares: list[M] = []
        self.most_spares = 1

    def numbers(self) -> list[int]:
        return sorted(self._live)

    def find(self, number: int | None) -> Version[M]:
        version = self.newest if number is None else self._live.get(number)
        if version is None:
            raise RequestError(
                f"version {number} of {self._key!r} was freed or never published; "
                f"the server holds {self.numbers()}"
            )
        return version

    def hold(self, version: Version[M]) -> Version[M]:
        version.holders += 1
        return version

    def release(self, version: Version[M]) -> None:
        version.holders -= 1
        if version.holders:
            return
        if self._live.get(version.number) is version:
            del self._live[version.number]
        if version is self._bound:
            self._bound = None  # The user's own object may serve another key too: never reuse it.
        else:
            self._spares = [version.model, *self._spares][: self.most_spares]

    @contextmanager
    def held(self, version: Version[M]) -> Iterator[Version[M]]:
        try:
            yield self.hold(version)
        finally:
            self.release(version)

    def pin(self, number: int | None) -> Version[M]:
        version = self.find(number)
        if version not in self._pins and len(self._pins) >= self._max_pinned:
            raise RequestError(
                f"{self._max_pinned} versions of {self._key!r} are pinned already, which is "
                "the limit pinned_versions"
            )
        self._pins[version] += 1
        return self.hold(version)

    def unpin(self, version: Version[M]) -> None:
        self._pins -= Counter([version])
        self.release(version)

    def add(self, number: int, model: M) -> Version[M]:
        """Add a version, held once by the caller."""
        self._live[number] = version = Version(number, model, holders=1)
        return version

    def advance(self, number: int, model: M) -> None:
        """Make `model` the newest version."""
        former = self.newest
        self.newest = self.add(number, model)
        self.release(former)

    def forget_numbers(self) -> None:
        """Let no version be found by its number. Those that are in use go on as they are."""
        self._live.clear()

    def take_spare(self) -> M | None:
        """A freed model to load into, which saves a clone on most publishes."""
        return self._spares.pop() if self._spares else None
