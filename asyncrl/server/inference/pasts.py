"""The pasts of one key: a tree of entries that never change, and the tickets that point into it.

A call names a ticket that it goes on from, and a new ticket for its own step. The client chooses
the numbers, so it can drop a ticket whether or not the answer reached it. The new ticket begins to
exist when the row is answered. So a row that fails, is cancelled or runs again leaves nothing.

An entry is in use while the window of some ticket, or of some running batch, reaches it. Nothing
is counted as tickets come and go. When free slots run out, one sweep finds the unused ones.
"""

import weakref
from collections.abc import Iterable

import numpy as np

from asyncrl.errors import RequestError, SessionLost
from asyncrl.models.entries import NO_ENTRY, BatchEntries, Block, Entries, Slots
from asyncrl.models.history import Arrays, History, Room
from asyncrl.protocol.frames import NO_PAST
from asyncrl.protocol.server_session import CallMessage, Session
from asyncrl.server.inference.backlog import Span
from asyncrl.server.inference.batch import Sizes

_GROWTH = 1.25
_LEAST_SPARE_SLOTS = 256
_LEAST_SPARE_COLUMNS = 8
_LARGE_PASTS_BYTES = 2 << 20  # Gathering these takes about as long as one more small pass.
_SHORTEST_BLOCK = 16  # Shorter pasts are as quick to gather.


class Pasts:
    def __init__(self, key: str, history: History, arrays: Arrays) -> None:
        self.history = history
        self.room = Room.of(history, arrays)
        self.sizes: Sizes = {}
        self._key = key
        self._arrays = arrays
        self._tickets: dict[Session, dict[int, int]] = {}
        """For each session, the slot of each ticket's last entry."""
        self._running: set[BatchEntries] = set()
        self._blocks: dict[int, Block] = {}
        """The block that each ticket is a row of, by the ticket's slot."""
        self._wide_blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self._start_empty()

    def count(self) -> int:
        return sum(map(len, self._tickets.values()))

    def bytes_in_use(self) -> int:
        self._sweep()
        return (len(self._earlier) - 1 - len(self._free)) * self.room.entry_bytes

    def is_a_batch_by_itself(self, message: CallMessage) -> bool:
        """Whether joining others would cost more than it gains, by ending this message's block."""
        assert message.tickets
        if not self._arrays.has_blocks or not message.rows:
            return False
        tickets = self._tickets.get(message.session, {})
        slots = [tickets.get(number, NO_ENTRY) for number in message.tickets.parents]
        steps = int(self._lengths[slots].max())
        return message.rows * steps * self.room.entry_bytes >= _LARGE_PASTS_BYTES

    def begin(self, spans: list[Span]) -> BatchEntries:
        """Find the pasts of a batch's rows, and reserve slots for their new entries."""
        parents = self._slots_of(spans)
        children = self._reserve(len(parents))
        lengths = self._lengths[parents]
        self._earlier[children] = parents
        self._lengths[children] = np.minimum(lengths + 1, self.history.window)
        block = self._block_for(parents, int(lengths.max(initial=0)))
        batch = BatchEntries(self._entries, self._earlier, parents, lengths, children, block)
        self._running.add(batch)
        return batch

    def end(self, batch: BatchEntries, answered: list[Span]) -> None:
        """Give the answered rows their tickets. `answered` is the whole batch, or empty."""
        assert batch.children is not None
        batch.block.tips = batch.children.copy()
        children = batch.children.tolist()
        for message, start, stop in answered:
            slots, children = children[: stop - start], children[stop - start :]
            if not message.over:
                assert message.tickets
                tickets = self._tickets_of(message.session)
                numbers = message.tickets.children[start:stop]
                self._forget(tickets, tickets.keys() & numbers)  # Only a faulty client repeats one.
                own = dict(zip(numbers, slots, strict=True))
                tickets.update(own)
                self._blocks.update(dict.fromkeys(own.values(), batch.block))
        self._running.discard(batch)
        self._on_fewer_in_use()

    def drop(self, session: Session, numbers: Iterable[int]) -> None:
        if tickets := self._tickets.get(session):
            self._forget(tickets, numbers)
            self._on_fewer_in_use()

    # Tickets

    def _tickets_of(self, session: Session) -> dict[int, int]:
        def drop_all() -> None:
            self.drop(session, list(self._tickets[session]))
            del self._tickets[session]

        if session not in self._tickets:
            self._tickets[session] = {}
            session.at_end.append(drop_all)
        return self._tickets[session]

    def _forget(self, tickets: dict[int, int], numbers: Iterable[int]) -> None:
        for number in numbers:
            self._blocks.pop(tickets.pop(number, NO_ENTRY), None)

    def _slots_of(self, spans: list[Span]) -> Slots:
        slots: list[int] = []
        for message, start, stop in spans:
            assert message.tickets
            tickets = self._tickets.get(message.session, {})
            for number in message.tickets.parents[start:stop]:
                if number != NO_PAST and number not in tickets:
                    raise SessionLost(
                        f"this past of {self._key!r} was lost with its session or its server; "
                        "start the episode again with past=None"
                    )
                slots.append(NO_ENTRY if number == NO_PAST else tickets[number])
        return np.array(slots, np.int64)

    # Slots

    def _start_empty(self) -> None:
        self._entries = Entries(self.history, self._arrays)
        self._earlier: Slots = np.array([NO_ENTRY], np.int64)
        self._lengths = np.zeros(1, np.int64)
        """For each slot, how many entries of the past that ends there are in the window."""
        self._free: Slots = np.zeros(0, np.int64)
        self._is_swept = True

    def _on_fewer_in_use(self) -> None:
        self._is_swept = False
        if not (self._running or any(self._tickets.values())):
            self._start_empty()

    def _reserve(self, count: int) -> Slots:
        if len(self._free) < count:
            self._sweep()
            self._grow(len(self._earlier) - 1 - len(self._free) + count)
        if len(self._free) < count:
            raise RequestError(
                f"the pasts of {self._key!r} fill its History's max_bytes "
                f"({self.room.max_bytes:,}), with {self.room.entry_bytes:,} for each step; "
                "keep fewer pasts, or raise max_bytes"
            )
        reserved, self._free = self._free[:count], self._free[count:]
        return reserved

    def _sweep(self) -> None:
        if self._is_swept:
            return
        self._is_swept = True
        tips = [np.fromiter(tickets.values(), np.int64) for tickets in self._tickets.values()]
        for batch in self._running:
            tips += batch.parents, batch.children  # type: ignore[arg-type]
        is_used = np.zeros(len(self._earlier), bool)
        is_used[NO_ENTRY] = True
        slots = np.concatenate([[NO_ENTRY], *tips])
        for _ in range(self.history.window):
            slots = np.unique(slots[~is_used[slots]])
            if not len(slots):
                break
            is_used[slots] = True
            slots = self._earlier[slots]
        self._free = np.flatnonzero(~is_used)

    def _grow(self, needed: int) -> None:
        """Keep spare slots in proportion to those in use, so that sweeps stay rare."""
        slots = len(self._earlier) - 1
        spare = max(int(needed * (_GROWTH - 1)), _LEAST_SPARE_SLOTS)
        wanted = min(needed + spare, self.room.max_bytes // self.room.entry_bytes)
        if slots < min(wanted, needed + spare // 2):
            self._earlier = np.pad(self._earlier, (0, wanted - slots))
            self._lengths = np.pad(self._lengths, (0, wanted - slots))
            self._free = np.append(self._free, np.arange(slots, wanted) + 1)
            if self._spare_entries() < 0:
                self._blocks.clear()

    # Blocks

    def _take_blocks(self, parents: Slots) -> Block | None:
        """End the blocks that have any of these pasts. Returns one that has most, in their rows."""
        found = None
        for block in {self._blocks[slot] for slot in parents.tolist() if slot in self._blocks}:
            for row, slot in enumerate(block.tips.tolist()):
                if self._blocks.get(slot) is block:
                    del self._blocks[slot]
                else:  # Its ticket was dropped, so its slot may be in another past by now.
                    block.tips[row] = -1
            if len(block.tips) == len(parents) and 2 * (block.tips == parents).sum() > len(parents):
                found = block
        return found

    def _block_for(self, parents: Slots, longest: int) -> Block:
        """Rows that come together for the first time get no columns, since few come again."""
        former = self._take_blocks(parents)
        if former is None or longest < _SHORTEST_BLOCK or not self._arrays.has_blocks:
            return Block(parents)
        if longest <= min(former.end - former.start, former.most_steps):
            return former
        self._wide_blocks.discard(former)
        most_steps = min(2 * longest, self.history.window)
        width = most_steps + max(most_steps // 8, _LEAST_SPARE_COLUMNS)
        if len(parents) * width > self._spare_entries():
            return Block(parents)
        self._wide_blocks.add(block := Block(parents, width, most_steps, end=longest))
        return block

    def _spare_entries(self) -> int:
        """How many entries `max_bytes` allows besides the pool and the blocks."""
        in_blocks = sum(len(block.tips) * block.width for block in self._wide_blocks)
        return self.room.max_bytes // self.room.entry_bytes - (len(self._earlier) - 1) - in_blocks
