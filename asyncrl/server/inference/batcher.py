"""The batching coroutine of one key."""

import asyncio
import contextlib
import dataclasses
import inspect
import math
import time
import traceback
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

from asyncrl.concurrency.clock import now
from asyncrl.concurrency.tasks import all_of
from asyncrl.concurrency.threads import Threads, awaited
from asyncrl.errors import DeviceError, RequestError, raised_by, to_failure
from asyncrl.log import log
from asyncrl.models.model import Model, Pass
from asyncrl.models.versions import Version, Versions
from asyncrl.nests.nest import Nest
from asyncrl.nests.rows import as_batch, layout_of, unstack
from asyncrl.protocol.messages import Form, Infer, Part
from asyncrl.server.inference.backlog import Backlog, Batching, Span, Waiting, halve
from asyncrl.server.inference.ceiling import Ceiling, is_out_of_memory
from asyncrl.server.inference.forward import BadOutput, Forward, Hooks, Results

_LARGE_ROWS = 32


class _Bucket(NamedTuple):
    method: str
    options: bytes
    version: Version[Model] | None
    layout: Hashable
    alone: object = None
    """Anything unique keeps the rows out of others' batches."""


class _Message:
    """The rows of one request, on their way through one batch or several."""

    def __init__(self, call: Infer, rows: Nest, client: Hashable, bucket: _Bucket) -> None:
        self.rows = rows
        self.whole = call.whole
        self.bucket = bucket
        self.waiting = Waiting(self, client, bucket, call.size, -math.inf)
        self.reply: asyncio.Future[list[Part]] = asyncio.get_running_loop().create_future()
        self.arrived = now()
        if call.size:
            self.waiting.arrived = self.arrived
        self._parts: dict[int, Part] = {}
        self._unanswered = call.size

    def answer(self, start: int, part: Part) -> None:
        if self.reply.done():
            return
        self._parts[start] = part
        self._unanswered -= part.size
        if self.whole and part.form == Form.FAILED:
            self.reply.set_result([part])
        elif not self._unanswered:
            self.reply.set_result([self._parts[start] for start in sorted(self._parts)])


class Batcher:
    def __init__(self, key: str, versions: Versions[Model], rules: Batching, hooks: Hooks) -> None:
        self.rules = rules
        self.hooks = hooks
        self.wake = asyncio.Event()
        self._key = key
        self._versions = versions
        self._backlog: Backlog[_Message] = Backlog()
        self._overlap = getattr(versions.newest.model, "overlap", 1)
        self._ahead = getattr(versions.newest.model, "computes_only", False)
        self._running: list[int] = []
        """The rows of each batch that is under way."""
        self._thread = Threads(f"asyncrl-{key}", self._overlap)
        self._ceiling = Ceiling()
        self._passes: Counter[Pass] = getattr(versions.newest.model, "passes", Counter())
        self._passes_logged = 0
        self._rows = self._batches = 0
        self._seconds = self._waited = 0.0

    def submit(self, call: Infer, client: Hashable) -> asyncio.Future[list[Part]]:
        rows, layout = self._intake(call)
        version = None if call.version is None else self._versions.find(call.version)
        alone = object() if not call.size or (call.apart and self.rules.min_batch == 1) else None
        bucket = _Bucket(call.method, call.options, version, layout, alone)
        message = _Message(call, rows, client, bucket)
        if version:
            self._versions.hold(version)
        message.reply.add_done_callback(lambda _: self._drop(message))
        self._backlog.add(message.waiting)
        self.wake.set()
        return message.reply

    async def serve(self) -> None:
        """Run batches until cancelled, or until the device breaks."""

        async def run_batches() -> None:
            while True:
                if not self._has_room():
                    self.wake.clear()
                    await self.wake.wait()
                elif spans := self._backlog.take(self._rules_now(), now()):
                    await self._run_batch(spans)
                else:
                    await self._idle()

        try:
            await all_of(*(run_batches() for _ in range(self._overlap + self._ahead)))
        finally:
            await self._thread.close()

    def stats(self) -> dict[str, Any]:
        paths: Counter[str] = Counter()
        for way, count in list(self._passes.items()):
            paths[way.path] += count
        return {
            **vars(self._rules_now()),
            "paths": dict(paths),
            "rows": self._rows,
            "batches": self._batches,
            "forward_seconds": self._seconds,
            "wait_seconds": self._waited,
            "waiting_rows": self._backlog.rows(),
        }

    def _rules_now(self) -> Batching:
        if (most := self._ceiling.rows(now())) >= self.rules.max_batch:
            return self.rules
        return dataclasses.replace(self.rules, max_batch=max(int(most), self.rules.min_batch))

    def _has_room(self) -> bool:
        """One batch may queue behind those that run, so that their thread never goes to sleep.

        It must be large, and no smaller than they are, or it would have gained from waiting.
        """
        if len(self._running) < self._overlap:
            return True
        return self._backlog.rows() >= min(max(_LARGE_ROWS, *self._running), self.rules.max_batch)

    def _intake(self, call: Infer) -> tuple[Nest, Hashable]:
        """Check a message's rows, and put them in the form that its method takes."""
        if call.form == Form.LISTED and isinstance(call.rows, list):
            if len(call.rows) == call.size:
                return call.rows, Form.LISTED
        elif isinstance(call.rows, tuple) and type(call.size) is int and call.size >= 0:
            rows = as_batch(call.rows, call.size)
            if self.hooks.collate_for(call.method):
                return unstack(rows, call.size), Form.LISTED
            return rows, layout_of(rows)
        raise RequestError("the rows of the request are malformed")

    def _drop(self, message: _Message) -> None:
        if message.waiting.taken < message.waiting.size or message.reply.cancelled():
            self._backlog.discard(message.waiting)
        if message.bucket.version:
            self._versions.release(message.bucket.version)
        del message.waiting.owner  # The cycle would keep the rows until the next collection.

    async def _idle(self) -> None:
        self.wake.clear()
        deadline = self._backlog.deadline(self.rules)
        if deadline == math.inf:
            await self.wake.wait()
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(max(deadline - now(), 0.001)):
                await self.wake.wait()

    async def _run_batch(self, spans: list[Span[_Message]]) -> None:
        bucket, taken = spans[0].owner.bucket, now()
        self._waited += sum([(taken - one.arrived) * (stop - start) for one, start, stop in spans])
        with self._versions.held(bucket.version or self._versions.newest) as version:
            last = spans[-1].owner
            if last.whole and last.waiting.taken < last.waiting.size and not last.reply.done():
                self._keep_on(version, last)
            self._running.append(rows := sum([stop - start for _, start, stop in spans]))
            try:
                await self._run_spans(spans, bucket, version)
            finally:
                self._running.remove(rows)

    def _keep_on(self, version: Version[Model], message: _Message) -> None:
        """The rest of a `many` runs on the version that it began on, and waits for no one."""
        self._backlog.discard(message.waiting)
        if message.bucket.version is None:
            message.bucket = message.bucket._replace(version=self._versions.hold(version))
        message.waiting.bucket, message.waiting.arrived = message.bucket, -math.inf
        self._backlog.add(message.waiting)

    async def _run_spans(
        self, spans: list[Span[_Message]], bucket: _Bucket, version: Version[Model]
    ) -> bool:
        """Returns whether one of the rows was too large for memory on its own."""
        spans = [span for span in spans if not span.owner.reply.done()]
        if not spans:
            return False
        label = repr(self._key if bucket.method == "forward" else f"{self._key}.{bucket.method}")
        inputs = [Span(message.rows, start, stop) for message, start, stop in spans]
        forward = Forward(label, version.model, self.hooks, bucket.method, bucket.options, inputs)
        try:
            results = await self._forward(forward)
        except DeviceError:
            raise
        except Exception as error:
            failure = error
        else:
            self._batches += 1
            self._log_new_passes()
            for (message, start, stop), (form, output) in zip(spans, results, strict=True):
                self._rows += stop - start
                message.answer(start, Part(stop - start, version.number, form, output))
            return False

        callers, rows = _by_caller(spans), sum(stop - start for _, start, stop in spans)
        if too_large := is_out_of_memory(failure):
            traceback.clear_frames(failure.__traceback__)  # They hold the batch's memory.
        if len(callers) > 1 or (too_large and rows > 1):
            # An output of a fixed, wrong length could pass for right in some half of the batch.
            singly = isinstance(failure, BadOutput)
            one_row_did_it = False
            for part in [[caller] for caller in callers] if singly else halve(spans):
                one_row_did_it |= await self._run_spans(part, bucket, version)
            if too_large and not one_row_did_it:
                self._shrink_below(rows)
            return one_row_did_it
        if not isinstance(failure, BadOutput):
            failure = raised_by(label + forward.describe_row(), failure)
        message, start, stop = spans[0]
        message.answer(start, Part(stop - start, version.number, Form.FAILED, to_failure(failure)))
        return too_large

    async def _forward(self, forward: Forward) -> Results:
        try:
            results = await self._thread.run(forward.run)
            if not inspect.isawaitable(results):
                return results
            started = time.perf_counter()
            output = await awaited(results)
            forward.seconds += time.perf_counter() - started
            return forward.finish(output)
        finally:
            self._seconds += forward.seconds / self._overlap

    def _shrink_below(self, rows: int) -> None:
        lowest = self._ceiling.lowest
        self._ceiling.lower(rows, now())
        if self._ceiling.lowest < lowest:
            most = self._rules_now().max_batch
            log.warning("a batch ran out of memory", key=self._key, rows=rows, max_batch=most)

    def _log_new_passes(self) -> None:
        for way in list(self._passes)[self._passes_logged :]:
            self._passes_logged += 1
            fields = {"key": self._key, "method": way.method, "device": way.device}
            if way.cause:
                log.warning(f"a key runs {way.path}", **fields, cause=way.cause)
            else:
                log.info(f"a key runs {way.path}", **fields)


def _by_caller(spans: list[Span[_Message]]) -> list[Span[_Message]]:
    callers = []
    for span in spans:
        rows = range(span.start, span.stop)
        callers += [span] if span.owner.whole else [Span(span.owner, i, i + 1) for i in rows]
    return callers
