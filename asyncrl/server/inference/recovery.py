"""What a key does about a batch that fails or hangs. The `Batcher` has the ordinary path.

A batch that raises is halved and run again, until the bad row is alone. A batch that runs out of
memory also lowers the size of later batches. A batch that hangs is given up once one of its callers
has left, and its other rows run again on a new thread.
"""

import dataclasses
import math
import time
import traceback
from collections import deque
from collections.abc import Collection

from asyncrl.concurrency.clocks import now
from asyncrl.concurrency.threads import Threads
from asyncrl.errors import raised_by
from asyncrl.log import log
from asyncrl.models.model import Model
from asyncrl.models.versions import Version, Versions
from asyncrl.protocol.frames import Part
from asyncrl.server.inference.backlog import Batching, Span
from asyncrl.server.inference.batch import BadOutput, Batch

_HUNG_SECONDS = 3.0  # at least
_HUNG_FACTOR = 10  # times as long as its slow batches have lately taken
_MOST_HUNG_THREADS = 32
_RETRY_SECONDS = 10.0
_SIGNS = ("out of memory", "can't allocate memory", "_ALLOC_FAILED")
"""Texts of the plain RuntimeError that torch raises when the host or a CUDA library lacks memory.
"""


class Recovery:
    def __init__(self, key: str, versions: Versions[Model]) -> None:
        self.retries: deque[tuple[list[Span], Version[Model]]] = deque()
        """Rows to run again, before any others. Each holds its version."""
        self.has_run_out_of_memory = False
        self.stuck: set[Batch] = set()
        """Batches that were given up and have not returned. A later batch's end clears this."""
        self._key = key
        self._versions = versions
        self._ceiling = Ceiling()
        self._hung_threads: list[Threads] = []
        self._slow_seconds = 0.0
        """The time of recent slow batches. A slow batch raises it, and any other halves it."""

    # A batch that fails

    def on_failure(self, batch: Batch, error: Exception) -> Part | None:
        """Retry the batch in parts. If it has only one caller, return that caller's error."""
        if is_too_large := is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)  # They hold the batch's memory.
            self._on_out_of_memory(batch.rows)
        callers = batch.callers()
        if isinstance(error, BadOutput) and len(callers) > 1:
            # An output of a fixed, wrong length could pass for right in some half of the batch.
            self.retry([[caller] for caller in callers], batch.version)
            return None
        if len(callers) > 1 or (is_too_large and batch.rows > 1):
            self.retry(batch.halves(), batch.version)
            return None
        if batch.refusal:
            return Part.failed(batch.rows, batch.version.number, batch.refusal)
        if not isinstance(error, BadOutput):
            error = raised_by(batch.label + batch.describe_row(), error)
        return Part.failed(batch.rows, batch.version.number, error)

    def retry(self, batches: list[list[Span]], version: Version[Model]) -> None:
        for spans in reversed(batches):
            self.retries.appendleft((spans, self._versions.hold(version)))

    def within_memory(self, rules: Batching) -> Batching:
        """The rules, with `max_batch` lowered to what has lately fitted in memory."""
        most = self._ceiling.rows(now()) if self.has_run_out_of_memory else math.inf
        if most >= rules.max_batch:
            return rules
        return dataclasses.replace(rules, max_batch=max(int(most), rules.min_batch))

    def _on_out_of_memory(self, rows: int) -> None:
        if rows <= 1:
            self._ceiling.lift()
            return
        lowest = self._ceiling.lowest
        self._ceiling.lower(rows, now())
        self.has_run_out_of_memory = True
        if (most := self._ceiling.lowest) < lowest:
            log.warning("a batch ran out of memory", key=self._key, rows=rows, max_batch=most)

    # A batch that hangs

    def on_return(self, batch: Batch) -> None:
        """Learn how long batches take. A batch that was given up may only have been slow."""
        if batch.given_up:
            self.stuck.discard(batch)
            doubled = 2 * self._hung_after_seconds() / _HUNG_FACTOR
            self._slow_seconds = max(self._slow_seconds, min(batch.seconds, doubled))
        else:
            self.stuck.clear()
            self._slow_seconds = max(batch.seconds, self._slow_seconds / 2)

    def should_give_up(self, deserted: Collection[Batch]) -> bool:
        """`deserted` are the running batches that a caller has left."""
        self._hung_threads = [threads for threads in self._hung_threads if threads.alive()]
        overdue = time.perf_counter() - self._hung_after_seconds()
        is_hung = any(batch.started is not None and batch.started < overdue for batch in deserted)
        return is_hung and len(self._hung_threads) < _MOST_HUNG_THREADS

    def give_up(self, running: list[Batch], threads: Threads) -> None:
        """Run these batches again, and leave their threads behind."""
        log.warning("giving up a batch that hangs, and that a caller has left", key=self._key)
        for batch in reversed(running):
            self.retry([batch.spans], batch.version)
        self.stuck.update(running)
        self._versions.newest.traits.abandon()
        threads.dismiss()
        self._hung_threads.append(threads)

    def _hung_after_seconds(self) -> float:
        return max(_HUNG_SECONDS, _HUNG_FACTOR * self._slow_seconds)


class Ceiling:
    """A temporary bound on a batch's rows, after a batch has run out of memory.

    It starts at half the rows of that batch, and doubles every ten seconds. Memory may have been
    short because of another process, which has since given it back.
    """

    def __init__(self) -> None:
        self.lowest = math.inf
        self._rows = math.inf
        self._since = 0.0

    def rows(self, now: float) -> float:
        if self._rows == math.inf:
            return math.inf
        doublings = int((now - self._since) / _RETRY_SECONDS)
        return self._rows * 2 ** min(doublings, 64)

    def lower(self, failed_rows: int, now: float) -> None:
        self._rows = min(self.rows(now), max(1, failed_rows // 2))
        self._since = now
        self.lowest = min(self.lowest, self._rows)

    def lift(self) -> None:
        """Remove the bound. A single row has failed, so the batch's size was not the cause."""
        self._rows = math.inf


def is_out_of_memory(error: Exception) -> bool:
    """Judges by the error's name and text, since this layer does not import torch."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
