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
    most_steps: int = 0
    """The longest past that it can take. The other columns let the window move on."""
    start: int = 0
    end: int = 0
    """The columns from `start` to `end` hold the pasts."""
    arrays: list[Any] | None = None
    """(rows, width, ...) for each leaf. None until they are gathered."""

    def move_to_front(self, steps: int) -> None:
        """Move the last steps to the first columns, in pieces that do not overlap their targets."""
        distance = self.end - steps
        for array in self.arrays or ():
            for start in range(0, steps, distance):
                stop = min(start + distance, steps)
                array[:, start:stop] = array[:, start + distance : stop + distance]
        self.end = steps


@dataclasses.dataclass(eq=False)
class BatchEntries:
    """One batch's entries. Give the model what `read` returns, and its result to `keep`."""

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
    _gathered: list[Any] = dataclasses.field(default_factory=list)
    """If the block is new, what it was filled with."""

    def trial(self, rows: list[int]) -> "BatchEntries":
        parents = self.parents[rows]
        return BatchEntries(
            self.entries, self.earlier, parents, self.lengths[rows], None, Block(parents)
        )

    def read(self) -> tuple[Nest, Any]:
        """The model's keyword `past`."""
        arrays = self.entries.arrays
        longest = int(self.lengths.max(initial=0))
        with self.entries.lock:
            self.entries.grow_to(len(self.earlier))
            found = self._from_block(longest) if self.block.width else self._gather(slice(None))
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

    def _gather(self, rows: Slots | slice) -> list[Any]:
        """The pasts of these rows, oldest first, and padded to the longest of them."""
        tips = self.parents[rows]
        slots = np.empty((self.lengths[rows].max(initial=0), len(tips)), np.int64)
        for column in slots[::-1]:
            column[:] = tips
            tips = self.earlier[tips]
        return self.entries.gather(np.ascontiguousarray(slots.T))

    def _from_block(self, longest: int) -> list[Any]:
        block, arrays = self.block, self.entries.arrays
        if block.end == block.width:
            block.move_to_front(longest)
        block.start = block.end - longest
        columns = slice(block.start, block.end)
        if block.arrays is None:
            self._gathered = self._gather(slice(None))
            block.arrays = [arrays.block(past, block.width) for past in self._gathered]
        elif len(others := np.flatnonzero(block.tips != self.parents)):  # such as new episodes
            rows = arrays.from_host(others)
            for array, past in zip(block.arrays, self._gather(others), strict=True):
                array[rows, columns] = 0
                array[rows, block.end - past.shape[1] : block.end] = past
        self._changes = list(map(arrays.changes, block.arrays))
        return [array[:, columns] for array in block.arrays]

    def _add_to_block(self, values: list[Any]) -> None:
        block = self.block
        if block.arrays is None:
            return
        if self._has_changed(block.arrays):  # This model needs a copy each time.
            self.entries.arrays.has_blocks = False
            self.block = Block(self.parents)
            return
        for array, value in zip(block.arrays, values, strict=True):
            array[:, block.end] = value
        block.end += 1

    def _has_changed(self, arrays: list[Any]) -> bool:
        """torch counts its own writes. Comparing a new block shows others, such as NumPy's."""
        if self._changes != list(map(self.entries.arrays.changes, arrays)):
            return True
        pairs = zip(self._gathered, arrays, strict=False)
        return any((past != array[:, : past.shape[1]]).any() for past, array in pairs)

    def _checked(self, entry: Nest) -> list[Any]:
        """The entry's arrays, in the order and the dtypes of the example's."""
        values = []

        def check(leaf: EntryLeaf, value: Any) -> None:
            array = self.entries.arrays.as_array(value)
            leaf.check(array, rows=len(self.parents))
            values.append(self.entries.arrays.cast(array, leaf.dtype))

        layout = self.entries.history.layout
        try:
            if (count := sum(one is not None for one in leaves(entry))) != len(self.entries.pools):
                raise ValueError(f"it has {count} arrays in place of {len(self.entries.pools)}")
            map_leaves(check, layout, entry)
        except (ValueError, TypeError, LookupError, RequestError) as error:
            cause = error if isinstance(error, ValueError) else "its containers differ"
            raise BadEntry(
                f"its entry must be rows of the History's example, {layout}, but {cause}"
            ) from None
        return values
