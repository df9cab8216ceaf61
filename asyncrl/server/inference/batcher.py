"""The batching of one key.

A call waits in the backlog until the model is free. `start_batches` then hands a batch to the key's
thread, and `_on_done` answers it. That is the whole way of a call that goes well. An *inline* key
has no thread: `start_batches` runs one batch itself, and the loop gets a turn before the next.

`Recovery` decides what becomes of a batch that fails or hangs.
"""

import asyncio
import dataclasses
import functools
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from asyncrl.concurrency.clocks import this_clock
from asyncrl.concurrency.threads import Threads, outcome_of
from asyncrl.errors import DeviceError, RequestError
from asyncrl.log import log
from asyncrl.models.model import Model
from asyncrl.models.versions import Version, Versions
from asyncrl.protocol.frames import APART, PASTS, WHOLE, Part
from asyncrl.protocol.server_session import CallMessage
from asyncrl.protocol.stats import KeyStats
from asyncrl.server.inference.backlog import Backlog, Batching, Span
from asyncrl.server.inference.batch import Batch, Hooks, Sizes, still_wanted
from asyncrl.server.inference.batch_with_pasts import BatchWithPasts
from asyncrl.server.inference.pasts import Pasts
from asyncrl.server.inference.recovery import Recovery

_LARGE_ROWS = 32
_WATCH_SECONDS = 0.25


@dataclasses.dataclass(slots=True)
class _Totals:
    rows: int = 0
    batches: int = 0
    forward_seconds: float = 0.0
    wait_seconds: float = 0.0
    logged_passes: int = 0


class Batcher:
    def __init__(
        self,
        key: str,
        versions: Versions[Model],
        rules: Batching,
        hooks: Hooks,
        pasts: Pasts | None,
    ) -> None:
        self.rules = rules
        self.hooks = hooks
        self._key = key
        self._pasts = pasts
        self._versions = versions
        self._backlog = Backlog()
        self._recovery = Recovery(key, versions)
        self._running: dict[Batch, asyncio.Task[None] | None] = {}
        """The running batches, oldest first.

        For an async model, each with the task that awaits it.
        """
        traits = versions.newest.traits
        self._overlap = 1 if rules.inline else traits.overlap
        self._most_running = self._overlap + 1 if traits.computes_only else self._overlap
        self._threads = Threads(key, self._overlap)
        self._start_is_due = False
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._passes = traits.passes
        self._sizes: Sizes = {}
        self._totals = _Totals()

    def open(self) -> None:
        """Call it on the server's loop, before any model call."""
        self._loop = asyncio.get_running_loop()
        self._now = this_clock()
        self._fault: asyncio.Future[None] = self._loop.create_future()

    async def serve(self) -> None:
        """Wait until cancelled, or until the device breaks."""
        try:
            await self._fault
        finally:
            for timer in self._timers.values():
                timer.cancel()
            tasks = [task for task in self._running.values() if task]
            self._give_up_running()
            await asyncio.gather(self._threads.close(), *tasks, return_exceptions=True)

    # Starting a batch

    def submit(self, message: CallMessage) -> None:
        route = message.route
        if message.pin is not None:
            message.version = self._versions.hold(self._versions.find(message.pin))
        message.due = not message.rows
        # Rows share a batch if they are alike in this. A new object is like no other.
        alike: object = route.definition
        is_apart = message.flags & APART
        if message.tickets and self._pasts:
            is_apart = is_apart or self._pasts.is_a_batch_by_itself(message)
        if message.due or (is_apart and self.rules.min_batch == 1):
            alike = object()
        elif self.hooks.collate and self.hooks.collate_for(route.method):
            alike = route.method, route.options, route.keywords
        message.bucket = ((alike, PASTS) if message.tickets else alike), message.version
        message.arrived = self._now()
        message.stop = self._on_cancelled
        self._backlog.add(message)
        # At the end of this turn, so that the messages that came together share a batch.
        if not self._start_is_due and (not self._running or self._has_room()):
            self._start_soon()

    def start_batches(self) -> None:
        self._start_is_due = False
        retries = self._recovery.retries
        while retries and len(self._running) < self._overlap and not self._start_is_due:
            spans, version = retries.popleft()
            self._start(self._without_withdrawn(spans), version)
        while self._backlog and not (retries or self._start_is_due) and self._has_room():
            now = self._now()
            rules = self.rules
            if self._recovery.has_run_out_of_memory:
                rules = self._recovery.within_memory(rules)
            spans = self._backlog.take(rules, now)
            if not spans:
                self._set_timer("max_wait", self._backlog.deadline() - now, self.start_batches)
                return
            version = self._versions.hold(spans[0][0].version or self._versions.newest)
            any_withdrawn = False
            for message, start, stop in spans:
                self._totals.wait_seconds += (now - message.arrived) * (stop - start)
                any_withdrawn = any_withdrawn or bool(message.withdrawn)
            if message.taken < message.rows and message.flags & WHOLE:
                self._keep_on_version(version, message)
            self._start(self._without_withdrawn(spans) if any_withdrawn else spans, version)

    def _has_room(self) -> bool:
        """Whether another batch may start now.

        One batch may queue behind the running ones, so that their thread never sleeps. It must be
        large, and no smaller than the running ones. A smaller batch gains more from waiting for
        rows.
        """
        if len(self._running) < self._overlap:
            return True
        rows = self._backlog.rows
        most = self.rules.max_batch
        if len(self._running) >= self._most_running or rows < min(_LARGE_ROWS, most):
            return False
        return rows >= min(max([batch.rows for batch in self._running]), most)

    def _keep_on_version(self, version: Version[Model], message: CallMessage) -> None:
        """Make the rest of a `many` run next, on the version that its first rows ran on."""
        if not message.due:
            self._backlog.discard(message)
            message.version = message.version or self._versions.hold(version)
            alike, _ = message.bucket
            message.bucket = alike, message.version
            message.due = True
            self._backlog.add(message)

    def _start(self, spans: list[Span], version: Version[Model]) -> None:
        """Start a batch.

        It takes over the caller's hold on `version`, and releases it when done.
        """
        if not spans or self._fault.done():
            self._versions.release(version)
            return
        if self._pasts and spans[0][0].tickets:
            batch: Batch = BatchWithPasts(spans, version, self.hooks, self._pasts)
        else:
            batch = Batch(spans, version, self.hooks, self._sizes)
        self._running[batch] = None
        if self.rules.inline:
            self._on_done(batch, *outcome_of(batch.run))
            return
        self._threads.start(batch.run, functools.partial(self._on_done, batch))

    def _start_soon(self) -> None:
        if not self._start_is_due:
            self._start_is_due = True
            self._loop.call_soon(self.start_batches)

    # Answering it

    def _on_done(self, batch: Batch, parts: Any, error: Exception | None) -> None:
        if not (parts is None or type(parts) is list):
            self._await(batch, parts)
            return
        self._totals.forward_seconds += batch.seconds / self._overlap
        self._recovery.on_return(batch)
        if not batch.given_up:
            del self._running[batch]
            if type(batch) is BatchWithPasts:
                batch.end(is_answered=parts is not None)
            if error:
                self._on_failure(batch, error)
            elif parts is None:
                self._recovery.retry([batch.spans], batch.version)
            else:
                self._totals.rows += batch.rows
                self._totals.batches += 1
                if len(self._passes) > self._totals.logged_passes:
                    self._log_new_passes()
                for (message, start, _), part in zip(batch.spans, parts, strict=True):
                    self._answer(message, start, part)
        self._versions.release(batch.version)
        if self._backlog or self._recovery.retries:
            if self.rules.inline:
                self._start_soon()
            else:
                self.start_batches()

    def _answer(self, message: CallMessage, start: int, part: Part) -> None:
        """Keep the part that begins at row `start`, and reply once the call has all its parts."""
        if message.over:
            return
        if part.rows == message.rows or (part.plan is None and message.flags & WHOLE):
            parts = [part]
        elif not (parts := message.add_part(start, part)):
            return
        if message.version or message.taken < message.rows or message.answered:
            self._release(message)
        message.session.answer(message, parts)
        if message.session.is_behind:  # Its other calls wait until it has read.
            for waiting in self._backlog.remove_client(message.session):
                message.session.start(self._resume, waiting)

    def _resume(self, message: CallMessage) -> None:
        self._backlog.add(message)
        self._start_soon()

    def _await(self, batch: Batch, answer: Awaitable[list[Part]]) -> None:
        async def wait() -> None:
            parts = None
            failure = None
            started = time.perf_counter()
            try:
                parts = await answer
            except Exception as error:
                failure = error
            except asyncio.CancelledError:
                self._versions.release(batch.version)
                raise
            batch.seconds += time.perf_counter() - started
            self._on_done(batch, parts, failure)

        task = self._loop.create_task(wait())
        task.add_done_callback(lambda _: self._recovery.stuck.discard(batch))
        if batch.given_up:
            self._loop.call_soon(task.cancel)
        else:
            self._running[batch] = task

    def _on_failure(self, batch: Batch, error: Exception) -> None:
        if isinstance(error, DeviceError):
            if not self._fault.done():
                self._fault.set_exception(error)
        elif part := self._recovery.on_failure(batch, error):
            message, start, _ = batch.spans[0]
            self._answer(message, start, part)

    # When its callers leave

    def _on_cancelled(self, message: CallMessage) -> None:
        self._release(message)
        if message.taken:
            self.watch_for_hangs()

    def _release(self, message: CallMessage) -> None:
        message.drop_parts()
        if message.taken < message.rows or not message.rows:
            self._backlog.discard(message)
        if message.version:
            self._versions.release(message.version)
            message.version = None

    def _without_withdrawn(self, spans: list[Span]) -> list[Span]:
        """Answer the withdrawn rows as failed, since every row needs an answer.

        Returns the rest.
        """
        for message, start, stop in spans:
            if not message.withdrawn:
                continue
            for row in message.withdrawn.intersection(range(start, stop)):
                self._answer(message, row, Part.failed(1, 0, RequestError("the row was withdrawn")))
        return still_wanted(spans)

    def watch_for_hangs(self) -> None:
        """Check regularly for a hang, for as long as a running batch has lost a caller."""
        if "hangs" not in self._timers:
            self._set_timer("hangs", _WATCH_SECONDS, self._look_for_hangs)

    def _look_for_hangs(self) -> None:
        deserted = [batch for batch in self._running if batch.has_lost_a_caller()]
        if self._recovery.should_give_up(deserted):
            self._recovery.give_up(list(self._running), self._threads)
            self._give_up_running()
            self._threads = Threads(self._key, self._overlap)
            self.start_batches()
        elif deserted:
            self.watch_for_hangs()

    def _give_up_running(self) -> None:
        """Each batch holds its version until its thread returns, which may be never."""
        for batch, task in self._running.items():
            batch.given_up = True
            if type(batch) is BatchWithPasts:
                batch.end(is_answered=False)
            if task:
                task.cancel()
        self._running.clear()

    def _set_timer(self, name: str, seconds: float, callback: Callable[[], None]) -> None:
        def ring() -> None:
            del self._timers[name]
            callback()

        if timer := self._timers.pop(name, None):
            timer.cancel()
        if seconds < math.inf and not self._fault.done():
            self._timers[name] = self._loop.call_later(max(seconds, 0.001), ring)

    # What it reports

    def stats(self) -> KeyStats:
        paths: Counter[str] = Counter()
        device = ""
        for a_pass, count in list(self._passes.items()):
            paths[a_pass.path] += count
            device = a_pass.device
        rules = self._recovery.within_memory(self.rules)
        return KeyStats(
            version=self._versions.newest.number,
            versions=self._versions.numbers(),
            max_batch=rules.max_batch,
            min_batch=rules.min_batch,
            max_wait=rules.max_wait,
            inline=rules.inline,
            device=device,
            paths=dict(paths),
            rows=self._totals.rows,
            batches=self._totals.batches,
            forward_seconds=self._totals.forward_seconds,
            wait_seconds=self._totals.wait_seconds,
            waiting_rows=self._backlog.rows,
            busy_seconds_now=self._busy_seconds_now(),
            pasts=self._pasts.count() if self._pasts else 0,
            past_bytes=self._pasts.bytes_in_use() if self._pasts else 0,
            max_past_bytes=self._pasts.room.max_bytes if self._pasts else 0,
        )

    def _busy_seconds_now(self) -> float:
        batches = [*self._running, *self._recovery.stuck]
        starts = [batch.started for batch in batches if batch.started is not None]
        return time.perf_counter() - min(starts) if starts else 0.0

    def _log_new_passes(self) -> None:
        for a_pass in list(self._passes)[self._totals.logged_passes :]:
            self._totals.logged_passes += 1
            fields = {"key": self._key, "method": a_pass.method, "device": a_pass.device}
            if a_pass.cause:
                log.warning(f"a key runs {a_pass.path}", **fields, cause=a_pass.cause)
            else:
                log.info(f"a key runs {a_pass.path}", **fields)
