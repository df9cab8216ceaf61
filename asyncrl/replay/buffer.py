"""The replay buffer.

Each item has a *position*, which counts up for ever. A `Storage` holds the items of a range of
positions. An item's *slot* is its position modulo the capacity, and its *mass*
is its priority to the power alpha. A `SumTree` has the mass of each slot, and turns random shares
of the total into slots. Users never see positions, only ids; `spans.Ids` says how they differ.
"""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from asyncrl.container import usable_memory
from asyncrl.errors import ConfigError, RequestError
from asyncrl.nests.nest import Array, Nest
from asyncrl.nests.rows import as_batch, count_rows
from asyncrl.replay.columns import BLOCK_BYTES, release, row_bytes, runs, slots_of
from asyncrl.replay.spans import Episodes, Ids
from asyncrl.replay.storage import Storage
from asyncrl.replay.tree import SumTree

_LEAST_MASS = 1e-280  # that of priority 0, which is drawn only while every priority is 0
_MOST_MASS = 1e280  # leaves room to sum them
_PRIORITIES_AT_ONCE = BLOCK_BYTES // 8


class Sample(NamedTuple):
    items: Nest
    """Stacked where shapes and dtypes agree, else a list. A window is their second axis."""
    ids: Array
    weights: Array
    mask: Array | None
    """With a window: (n, before + 1 + after), False where a step is padding."""


class Replay:
    """Draws item i with probability priorityᵢ^alpha / Σ, and evicts the oldest first.

    The first add is refused if `capacity` items of its size would be over `max_bytes`, which by
    default is the memory that this process may use: the machine's, or its container's.

    On a server, `samples_per_insert` makes whichever side is ahead wait. A local replay has no one
    to wait for. So the ratio does not apply, and `sample` raises while there are too few items.
    """

    def __init__(
        self,
        capacity: int,
        alpha: float = 0.6,
        seed: int | None = None,
        max_bytes: int | None = None,
        samples_per_insert: float | None = None,
    ) -> None:
        if not capacity >= 1 or capacity % 1:
            raise ConfigError(f"a replay's capacity must be a positive integer, not {capacity!r}")
        if not 0 <= alpha < math.inf:
            raise ConfigError(f"alpha must be zero or more, not {alpha!r}")
        for name, value in (("max_bytes", max_bytes), ("samples_per_insert", samples_per_insert)):
            if value is not None and not 0 < value < math.inf:
                raise ConfigError(f"{name} must be positive, not {value!r}")
        self.capacity = int(capacity)
        self.alpha = float(alpha)
        self.max_bytes = max_bytes or usable_memory()
        self.samples_per_insert = samples_per_insert
        self._power = self.alpha or 1.0  # A uniform buffer keeps priorities only to pass them on.
        self._priority_limit = _MOST_MASS ** (1 / max(self._power, 1))
        self._rng = np.random.default_rng(seed)
        self._tree = SumTree(self.capacity)
        self.storage = Storage(self.capacity, self.max_bytes)
        self._episodes = Episodes()
        self._ids = Ids()
        self._highest_priority = 0.0

    def __len__(self) -> int:
        return self.storage.stop - self.storage.first

    def size(self) -> int:
        return len(self)

    @property
    def nbytes(self) -> int:
        """The size of the items."""
        return self.storage.nbytes

    def add(self, item: Nest, priority: float | None = None) -> int:
        """Add one item, by default at the highest priority so far. Returns its id."""
        if not (type(priority) is float and 0 <= priority <= self._priority_limit):
            priority = None if priority is None else self._checked_priorities(priority, 1).item()
        first = self.storage.first
        position = self.storage.stop
        self.storage.add(item)
        if self.storage.is_ragged:
            self._forget_evicted(first)
        if priority is None:
            priority = self._highest_priority or 1.0
        self._highest_priority = max(self._highest_priority, priority)
        mass = max(priority**self._power, _LEAST_MASS)
        self._tree.set_one(position % self.capacity, mass)
        return self._ids.newest(position)

    def add_many(self, items: Nest, priorities: Any = None) -> Array:
        """Add the rows of a nest with a leading axis. Returns their ids."""
        batch = as_batch(items)
        if row_bytes(batch) == 0:  # Any number of them would fit in one small request.
            raise RequestError("the items hold nothing: each of their arrays is empty")
        count = count_rows(batch)
        checked = None if priorities is None else self._checked_priorities(priorities, count)
        first = self.storage.first
        start = self._ids.newest(self.storage.stop)
        ids = np.arange(start, start + count)
        if count:
            self.storage.add_many([(batch, count)])
            self._forget_evicted(first)
            self._prioritize_newest(count, checked)
        return ids

    def add_episode(self, steps: Nest, priorities: Any = None) -> Array:
        """Like `add_many`, and the rows are each other's neighbours in a `window`."""
        start = self.storage.stop
        self._episodes.reserve(1, self.storage.first)
        ids = self.add_many(steps, priorities)
        if len(ids) > 1:
            self._episodes.add(np.array([[start, self.storage.stop]]))
        return ids

    def sample(
        self,
        n: int,
        beta: float = 0.4,
        *,
        window: tuple[int, int] | None = None,
        min_size: int | None = None,
    ) -> Sample:
        """Draw with replacement, one item from each of `n` equal shares of the probability.

        The weights are (size · probability)^−beta, over the largest of them.
        """
        needed = self.needs(n, beta, window, min_size)
        if len(self) < needed:
            raise RequestError(f"the replay holds {len(self)} items, and min_size is {needed}")
        first = self.storage.first
        shares = (np.arange(n) + self._rng.random(n)) / n
        if self.alpha:
            slots = self._tree.find(shares)
            masses = self._tree.leaves.take(slots)
            weights = ((masses.min() / masses) ** beta).astype(np.float32)
            positions = slots_of(slots - first, self.capacity) + first
        else:
            positions = first + np.minimum(shares * len(self), len(self) - 1).astype(np.int64)
            weights = np.ones(n, np.float32)
        steps, mask = (positions, None) if window is None else self._windows(positions, *window)
        return Sample(self.storage.take(steps, mask), self._ids.of(positions), weights, mask)

    def prioritize(self, ids: Any, priorities: Any) -> None:
        """Ids that are unknown, or whose items were evicted, are ignored."""
        try:
            ids = np.asarray(ids).ravel()
        except (TypeError, ValueError) as error:
            raise RequestError(f"ids are the integers that sample returned: {error}") from None
        if ids.size and ids.dtype.kind not in "iu":
            raise RequestError(f"ids are the integers that sample returned, not {ids.dtype}")
        checked = self._checked_priorities(priorities, len(ids))
        positions = self._ids.positions(ids.astype(np.int64, copy=False))
        ages = (positions - self.storage.first).view(np.uint64)  # Negative ones become huge.
        if len(ages) and _largest(ages) >= len(self):
            positions = positions[ages < len(self)]
            checked = checked[ages < len(self)]
        if len(positions):
            self._tree.set_many(slots_of(positions, self.capacity), self._masses(checked))
            self._highest_priority = max(self._highest_priority, _largest(checked))

    def needs(self, n: int, beta: float, window: Any, min_size: int | None) -> int:
        """Check the arguments of `sample`, and return how many items it needs."""
        try:
            before, after = (0, 0) if window is None else map(operator.index, window)
            needed = min(n, self.capacity) if min_size is None else operator.index(min_size)
            valid = operator.index(n) > 0 and 0 <= beta < math.inf and min(before, after) >= 0
            valid = valid and math.isfinite(beta)  # An integer may be beyond any float.
        except (TypeError, ValueError, OverflowError):
            valid = False
        if not valid:
            raise RequestError(
                "sample takes n of 1 or more, beta of 0 or more, and a window of two counts, not "
                f"n={n!r}, beta={beta!r}, window={window!r}, min_size={min_size!r}"
            )
        if needed > self.capacity:
            raise RequestError(f"min_size {needed} is over the replay's capacity, {self.capacity}")
        return max(1, needed)

    def state_dict(self, *, as_bytes: bool = False) -> dict[str, Any]:
        """The whole replay as a nest. Its `batches` are views, which later adds change.

        The oldest items come first. With `as_bytes`, the `packed` items are the buffer's own bytes,
        and not an array each.
        """
        first = self.storage.first
        priorities = np.empty(len(self))
        for slots, rows in runs(first, self.storage.stop, self.capacity, _PRIORITIES_AT_ONCE):
            masses = self._tree.leaves[slots]
            priorities[rows] = np.where(masses > _LEAST_MASS, masses ** (1 / self._power), 0)
        packed = self.storage.packed()
        return {
            "first": first,
            "batches": self.storage.batches(),
            "packed": packed if as_bytes else [np.frombuffer(item, np.uint8) for item in packed],
            "priorities": priorities,
            "episodes": self._episodes.since(first) - first,
            "highest": self._highest_priority,
            "eras": list(self._ids.eras),
            "rng": self._rng.bit_generator.state,
        }

    def load_state_dict(self, state: dict[str, Any], *, consume: bool = False) -> None:
        """Replace the items. If there are more than the capacity, the newest are kept.

        With `consume`, the state's arrays are emptied as they are copied, to save memory.
        """
        highest = state["highest"]
        eras = list(state["eras"])
        self._rng.bit_generator.state = state["rng"]
        self._tree = SumTree(self.capacity)
        self.storage.clear(state["first"])
        self._episodes = Episodes()
        self._add_state(state, consume)
        self._highest_priority = highest
        self._ids.eras = eras

    def add_state(self, state: dict[str, Any]) -> None:
        """Add the items of another buffer's `state_dict`."""
        self._add_state(state, consume=False)

    def drop_state(self, state: dict[str, Any]) -> None:
        """Remove the items that this buffer held when it gave that `state_dict`."""
        first = self.storage.first
        self.storage.evict_before(state["first"] + len(state["priorities"]))
        self._forget_evicted(first)

    def begin_era(self, era: int) -> None:
        """Give the items that are added from now on ids that no other era has.

        A server calls this at each start, with a number that it has never used.
        """
        self._ids.begin(era, self.storage.stop, self.storage.first)

    def _add_state(self, state: dict[str, Any], consume: bool) -> None:
        batches = [(batch, count_rows(batch)) for batch in map(as_batch, state["batches"])]
        packed = [item if type(item) is bytes else item.tobytes() for item in state["packed"]]
        total = sum(count for _, count in batches) + len(packed)
        priorities = self._checked_priorities(np.ravel(state["priorities"]), total)
        bounds = np.asarray(state["episodes"], np.int64).reshape(-1, 2)
        if (np.diff(bounds.ravel(), prepend=0, append=total) < 0).any():
            raise RequestError("the episodes do not match the items")
        first = self.storage.first
        bounds = bounds + self.storage.stop
        self._episodes.reserve(len(bounds), first)
        self.storage.add_many(batches, packed, consume)
        self._episodes.add(bounds)
        if total:
            self._forget_evicted(first)
            self._prioritize_newest(total, priorities, consume)

    def _windows(self, positions: Array, before: int, after: int) -> tuple[Array, Array]:
        """The position of each step, and the mask. Padding has the position that was drawn."""
        starts, stops = self._episodes.around(positions)
        near = positions[:, None] + np.arange(-before, after + 1)
        mask = (near >= np.maximum(starts, self.storage.first)[:, None]) & (near < stops[:, None])
        return np.where(mask, near, positions[:, None]), mask

    def _forget_evicted(self, first: int) -> None:
        """Clear the slots that were emptied since `first` was the oldest, and not filled again."""
        start = max(first, self.storage.stop - self.capacity)
        for slots, _ in runs(start, self.storage.first, self.capacity):
            self._tree.set_run(slots.start, slots.stop, 0.0)

    def _checked_priorities(self, priorities: Any, count: int) -> Array:
        try:
            found = np.asarray(priorities, np.float64).ravel()
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise RequestError(f"priorities must be numbers: {error}") from None
        if len(found) != count:
            if np.ndim(priorities):
                raise RequestError(f"there are {len(found)} priorities for {count} items")
            found = found.repeat(count)
        # Read as unsigned integers, negative numbers and NaN are above every good priority.
        if count and not 0 < found[found.view(np.uint64).argmax()] <= self._priority_limit:
            for bad in found[~((found >= 0) & (found <= self._priority_limit))]:
                raise RequestError(f"a priority must be finite and not negative, and {bad} is not")
        return found

    def _masses(self, priorities: Array, out: Array | None = None) -> Array:
        masses = np.power(priorities, self._power, out=out)
        return np.maximum(masses, _LEAST_MASS, out=masses)

    def _prioritize_newest(
        self, count: int, priorities: Array | None, consume: bool = False
    ) -> None:
        """Set the priorities of the newest items.

        It must not allocate, since they are added already.
        """
        if priorities is None:
            priorities = np.broadcast_to(self._highest_priority or 1.0, count)
            self._highest_priority = priorities.item(0)
        else:
            self._highest_priority = max(self._highest_priority, _largest(priorities))
        kept = priorities[-len(self) :]
        stop = self.storage.stop
        for slots, rows in runs(stop - len(kept), stop, self.capacity, _PRIORITIES_AT_ONCE):
            masses = self._masses(kept[rows], out=self._tree.leaves[slots])
            self._tree.set_run(slots.start, slots.stop, masses)
            if consume:
                release(kept[rows])


def _largest(values: Array) -> Any:
    """`values.max()`. On a small array, this takes a third of the time of `max`."""
    return values.item(values.argmax())
