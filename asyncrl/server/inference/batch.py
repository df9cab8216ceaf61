"""One batch: from the rows of several messages, through the model, to each message's answer.

`run` copies the rows into arrays with a leading row axis, or passes them to `collate`, and runs the
model. `finish` then cuts the output into one `Part` for each span, which is already the bytes that
will travel. Both run on the key's thread, so the server's loop touches no row unless the key is
inline.
"""

import functools
import itertools
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from asyncrl.errors import RemoteError, RequestError
from asyncrl.models.model import Model
from asyncrl.models.versions import Version
from asyncrl.nests.codec import decode
from asyncrl.nests.nest import Array, Nest, leaves
from asyncrl.nests.plans import Chunk, Stacked, stacked_plan, write_ragged
from asyncrl.nests.rows import capture_columns, stack
from asyncrl.protocol.frames import SHARED, WHOLE, Part
from asyncrl.protocol.messages import EVERY_METHOD
from asyncrl.server.inference.backlog import Span

Calls: TypeAlias = list[tuple[Any, ...]]
Collate: TypeAlias = Callable[[Calls], Any]
Split: TypeAlias = Callable[[Any, Calls], Any]


class BadOutput(RemoteError):
    """The model returned, but not one result for each row."""


@dataclass(frozen=True)
class Hooks:
    """A key's `collate` and `split`, by method."""

    collate: Mapping[str, Collate]
    split: Mapping[str, Split]

    def collate_for(self, method: str) -> Collate | None:
        return self.collate.get(method) or self.collate.get(EVERY_METHOD)

    def split_for(self, method: str) -> Split | None:
        return self.split.get(method) or self.split.get(EVERY_METHOD)


class Batch:
    """Rows of one bucket, on one version. `run` and `finish` give a `Part` for each span."""

    started: float | None = None
    """When a thread began to run it, by `perf_counter`."""
    seconds = 0.0
    given_up = False

    def __init__(self, spans: list[Span], version: Version[Model], hooks: Hooks) -> None:
        self.spans = spans
        self.version = version
        self.route = spans[0][0].route
        self.counts: list[int] = []
        self._chunks: list[list[Chunk]] = []
        """Each span's rows. They are taken now, because a finished call drops its own."""
        for message, start, stop in spans:
            self.counts.append(stop - start)
            self._chunks.append(
                message.chunks if stop - start == message.rows else message.cut(start, stop)
            )
        self.rows = sum(self.counts)
        self._hooks = hooks

    @property
    def label(self) -> str:
        key = self.route.key
        method = self.route.method
        return repr(key if method == "forward" else f"{key}.{method}")

    def run(self) -> list[Part] | Awaitable[Nest] | None:
        """Run the model on the rows. This blocks.

        An async model's awaitable is returned as it is, for the caller to await and pass to
        `finish`. None means that the batch did not run, and must be made again from the calls that
        still wait.
        """
        if self.given_up:
            return None
        started = self.started = time.perf_counter()
        try:
            args, kwargs = self._inputs()
            for message, _, _ in self.spans:
                # The client of a finished call may have reused its shared memory.
                if message.over and message.flags & SHARED:
                    return None
            if self.route.options:
                kwargs = dict(**kwargs, **decode([self.route.options]))
            # `TorchModel.run`, or `FunctionModel.run` for a plain function.
            output = self.version.model.run(self.route.method, args, kwargs)
            return output if _is_awaitable(type(output)) else self.finish(output)
        finally:
            self.seconds = time.perf_counter() - started

    def finish(self, output: Nest) -> list[Part]:
        """Cut the output into a part for each span. Parts are copies: a model may reuse buffers."""
        split = self._hooks.split_for(self.route.method) if self._hooks.split else None
        if split:
            output = list(split(output, [args for args, _ in self._calls()]))
            if len(output) != self.rows:
                raise BadOutput(
                    f"split of {self.label} gave {len(output)} results for {self.rows} calls"
                )
        number = self.version.number
        parts = []
        try:
            if split:
                start = 0
                for count in self.counts:
                    parts.append(Part(count, number, *write_ragged(output[start : start + count])))
                    start += count
            else:
                columns: list[Array] = []
                plan = stacked_plan(capture_columns(output, columns, self.rows))
                payloads = plan.write_columns(columns, self.counts)
                for index, count in enumerate(self.counts):
                    parts.append(Part(count, number, plan, payloads[index]))
        except RequestError as error:
            raise BadOutput(f"{self.label} returned a bad output: {error}") from None
        return parts

    def callers(self) -> list[Span]:
        """A span for each caller."""
        found: list[Span] = []
        for message, start, stop in self.spans:
            if message.flags & WHOLE:
                found.append((message, start, stop))
            else:
                found += [(message, row, row + 1) for row in range(start, stop)]
        return found

    def halves(self) -> list[list[Span]]:
        """Cut a batch of two or more rows in two: between its spans, if it has several."""
        if len(self.spans) > 1:
            middle = len(self.spans) // 2
            return [self.spans[:middle], self.spans[middle:]]
        ((message, start, stop),) = self.spans
        middle = (start + stop) // 2
        return [[(message, start, middle)], [(message, middle, stop)]]

    def has_lost_a_caller(self) -> bool:
        """Whether one of its callers has stopped waiting."""
        return still_wanted(self.spans) != self.spans

    def describe_row(self) -> str:
        """The dtypes and shapes of the first row, for an error about it."""
        try:
            arrays = [leaf for leaf in leaves(self._calls()[:1]) if hasattr(leaf, "shape")]
        except Exception:  # That it cannot be read may be the error.
            return ""
        found = ", ".join(f"{array.dtype} {array.shape}" for array in arrays[:8])
        return f", given a row of {found}," if found else ""

    def _inputs(self) -> tuple[tuple[Nest, ...], dict[str, Nest]]:
        """The model's arguments. They are copies: a model may change them, and may run again."""
        plan = self.route.plan
        collate = self._hooks.collate_for(self.route.method) if self._hooks.collate else None
        if collate is None and isinstance(plan, Stacked):
            chunks = [*itertools.chain.from_iterable(self._chunks)]
            return plan.gather(chunks, self.rows, self.version.traits.allocate)
        calls = self._calls()
        if collate is None:
            return stack(calls)
        batched = collate([args for args, _ in calls])
        args = batched if isinstance(batched, tuple) else (batched,)
        keywords = [kwargs for _, kwargs in calls]
        return args, stack(keywords) if any(keywords) else {}

    def _calls(self) -> list[Nest]:
        """Each row's `(args, kwargs)`."""
        calls: list[Nest] = []
        for (message, _, _), chunks, count in zip(
            self.spans, self._chunks, self.counts, strict=True
        ):
            plan = message.route.plan
            calls.extend(plan.rows(chunks[0] if len(chunks) == 1 else b"".join(chunks), count))
        return calls


def still_wanted(spans: list[Span]) -> list[Span]:
    """The spans, less the rows whose callers have left."""
    wanted: list[Span] = []
    for span in spans:
        message, start, stop = span
        if message.over:
            continue
        if not message.withdrawn or message.withdrawn.isdisjoint(range(start, stop)):
            wanted.append(span)
        else:
            rows = [row for row in range(start, stop) if row not in message.withdrawn]
            wanted += [(message, row, row + 1) for row in rows]
    return wanted


_is_awaitable: Callable[[type], bool] = functools.lru_cache(maxsize=64)(
    lambda kind: issubclass(kind, Awaitable)
)
