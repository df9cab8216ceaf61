"""The values of a key's entries, on its model's device: read before a batch, and written after.

Each entry has a *slot* in the pool, and knows the slot of the entry before it. A batch gathers the
pasts of its rows from there. For long pasts that copy costs more than the model. So if the same
episodes come again in the same order, their gathered pasts are kept as a `Block` with spare
columns. Each later batch of theirs gets a view of the block, and adds one column to it.

`server.inference.pasts` decides, on the loop, which slots and which block a batch uses. The code
here runs in the batch's thread.
"""

import dataclasses
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncrl.errors import RequestError
from asyncrl.models.history import Arrays, EntryLeaf, History
from asyncrl.nests.nest import Nest, leaves, map_leaves

Slots = NDArray[np.int64]

NO_ENTRY = 0
"""The slot before each episode's first entry. It holds zeros, which pad the shorter pasts."""


class BadEntry(Exception):
    """The model did not return an output and an entry like the example."""


class Entries:
    """The pool: an array of (slots, ...) for each leaf of an entry."""

    def __init__(self, history: History, arrays: Arrays) -> None:
        self.history = history
        self.arrays = arrays
        self.lock = threading.Lock()
        """Held while the pool is used, since another batch's thread may grow it."""
        self.pools = [np.empty((0, *leaf.shape)) for leaf in history.leaves]

    def grow_to(self, slots: int) -> None:
        for index, leaf in enumerate(self.history.leaves):
            if (used := len(self.pools[index])) < slots:
                pool = self.arrays.empty((slots, *leaf.shape), leaf.dtype)
                pool[NO_ENTRY] = 0
                if used:
                    pool[:used] = self.pools[index]
                self.pools[index] = pool

    def gather(self, slots: Slots) -> list[Any]:
        on_device = self.arrays.from_host(slots)
        return [self.arrays.gather(pool, on_device) for pool in self.pools]


@dataclasses.dataclass(eq=False)
class Block:
    """The pasts of one batch side by side, for the next batch of the same episodes."""

    tips: Slots
    """The slot of each row's last entry."""
    width: int = 0
    """The number of columns. With 0, the block only shows whether its episodes come again."""
    start: int = 0
    end: int = 0
    """The columns from `start` to `end` hold the pasts."""
    arrays: list[Any] | None = None
    """(rows, width, ...) for each leaf. None until they are gathered."""


@dataclasses.dataclass(eq=False)
class Step:
    """One batch's use of the pool. Give the model what `read` returns, and its result to `keep`."""

    entries: Entries
    earlier: Slots
    """For each slot of the pool, the slot of the entry before it."""
    parents: Slots
    """For each row, the slot of its past's last entry."""
    lengths: NDArray[np.int64]
    children: Slots | None
    """For each row, the slot for its new entry. None in a trial run, which keeps nothing."""
    block: Block
    is_void: bool = False
    """Whether its batch was given up. Its slots may be another's by now."""
    _changes: list[int] = dataclasses.field(default_factory=list)

    def trial(self, rows: list[int]) -> "Step":
        parents = self.parents[rows]
        return Step(self.entries, self.earlier, parents, self.lengths[rows], None, Block(parents))

    def read(self) -> tuple[Nest, Any]:
        """The model's keyword `past`."""
        arrays = self.entries.arrays
        longest = int(self.lengths.max(initial=0))
        with self.entries.lock:
            self.entries.grow_to(len(self.earlier))
            if self.block.width:
                found = self._from_block(longest)
            else:
                found = self.entries.gather(self._slots_of(self.parents, longest, longest))
        remaining = iter(found)
        entries = map_leaves(lambda _: next(remaining), self.entries.history.layout)
        return entries, arrays.from_host(np.arange(longest, 0, -1) <= self.lengths[:, None])

    def keep(self, result: Any) -> Nest:
        """Store the entry of the model's `(output, entry)`, and return the output."""
        if self.children is None:
            return result
        if not (isinstance(result, tuple) and len(result) == 2):
            raise BadEntry("with a past, it must return the pair (output, entry)")
        output, entry = result
        values = self._checked(entry)
        with self.entries.lock:
            if not self.is_void:
                slots = self.entries.arrays.from_host(self.children)
                for pool, value in zip(self.entries.pools, values, strict=True):
                    pool[slots] = value
        self._add_to_block(values)
        return output

    def _slots_of(self, tips: Slots, longest: int, width: int) -> Slots:
        """(rows, width). The first `longest` columns have each past, oldest first."""
        slots = np.full((width, len(tips)), NO_ENTRY)
        for column in reversed(range(longest)):
            slots[column] = tips
            tips = self.earlier[tips]
        return np.ascontiguousarray(slots.T)

    def _from_block(self, longest: int) -> list[Any]:
        block = self.block
        block.start = block.end - longest
        columns = slice(block.start, block.end)
        if block.arrays is None:
            block.arrays = self.entries.gather(self._slots_of(self.parents, longest, block.width))
        elif len(others := np.flatnonzero(block.tips != self.parents)):  # such as new episodes
            their_longest = int(self.lengths[others].max())
            slots = self._slots_of(self.parents[others], their_longest, their_longest)
            rows = self.entries.arrays.from_host(others)
            for array, past in zip(block.arrays, self.entries.gather(slots), strict=True):
                array[rows, columns] = 0
                array[rows, block.end - their_longest : block.end] = past
        self._changes = list(map(self.entries.arrays.changes, block.arrays))
        return [array[:, columns] for array in block.arrays]

    def _add_to_block(self, values: list[Any]) -> None:
        block = self.block
        if block.arrays is None:
            return
        if self._changes != list(map(self.entries.arrays.changes, block.arrays)):
            block.arrays = None  # The model has written to its past.
            block.width = 0
            return
        for array, value in zip(block.arrays, values, strict=True):
            array[:, block.end] = value
        block.end += 1

    def _checked(self, entry: Nest) -> list[Any]:
        """The entry's arrays, in the order and the dtypes of the example's."""
        values = []

        def check(leaf: EntryLeaf, value: Any) -> None:
            values.append(self.entries.arrays.converted(value, leaf.dtype))
            wanted = len(self.parents), *leaf.shape
            if (shape := tuple(values[-1].shape)) != wanted:
                raise ValueError(f"it has shape {shape} in place of {wanted}, with the rows first")

        layout = self.entries.history.layout
        try:
            if (count := sum(one is not None for one in leaves(entry))) != len(self.entries.pools):
                raise ValueError(f"it has {count} arrays in place of {len(self.entries.pools)}")
            map_leaves(check, layout, entry)
        except (ValueError, TypeError, LookupError, RequestError) as error:
            raise BadEntry(f"its entry is not like the History's example: {error!r}") from None
        return values
