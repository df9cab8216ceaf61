"""One batch: from the rows of several messages, through the model, to each message's answer.

`run` copies the rows into arrays with a leading row axis, or passes them to `collate`, and runs the
model. It then cuts the output into one `Part` for each span, which is already the bytes that
will travel. All that is on the key's thread, so the server's loop touches no row unless the key is
inline.

An output's first axis must be the rows. Another axis, such as the layers of an LSTM's state, may be
as long as the batch by chance. So a new form of output is trusted only once it has been seen at a
second size, if need be in a trial run of one or two of the batch's rows.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from asyncrl.concurrency.tasks import awaited
from asyncrl.errors import Error, RemoteError, RequestError
from asyncrl.models.model import Model
from asyncrl.models.versions import Version
from asyncrl.nests.codec import decode
from asyncrl.nests.nest import Array, Nest, leaves
from asyncrl.nests.plans import Chunk, Plan, Stacked, stacked_plan, write_ragged
from asyncrl.nests.rows import capture_columns, stack
from asyncrl.protocol.frames import SHARED, WHOLE, Part
from asyncrl.protocol.messages import EVERY_METHOD
from asyncrl.server.inference.backlog import Span

Calls: TypeAlias = list[tuple[Any, ...]]
Collate: TypeAlias = Callable[[Calls], Any]
Split: TypeAlias = Callable[[Any, Calls], Any]
Sizes: TypeAlias = dict[Hashable, int]
"""For each form of a key's output: the one batch size that it was seen at, or `_TRUSTED`."""

_TRUSTED = 0
_MOST_FORMS = 4096


class Runs(Protocol):
    def run(self, method: str, args: tuple[Nest, ...], kwargs: dict[str, Nest]) -> Nest:
        """`TorchModel.run`, or `FunctionModel.run` for a plain function."""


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
    """Rows of one bucket, on one version. `run` gives a `Part` for each span."""

    started: float | None = None
    """When a thread began to run it, by `perf_counter`."""
    seconds = 0.0
    given_up = False
    refusal: Error | None = None
    """Why the server will not run these rows. A caller gets this error as it is."""
    _form_in_doubt: Hashable | None = None

    def __init__(
        self, spans: list[Span], version: Version[Model], hooks: Hooks, sizes: Sizes
    ) -> None:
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
        self._model: Runs = version.model
        self._hooks = hooks
        self._sizes = sizes

    @property
    def label(self) -> str:
        key = self.route.key
        method = self.route.method
        return repr(key if method == "forward" else f"{key}.{method}")

    def run(self) -> list[Part] | Awaitable[list[Part]] | None:
        """Run the model on the rows. This blocks.

        For an async model, the result must be awaited. None means that the batch did not run, and
        must be made again from the calls that still wait.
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
            output = self._model.run(self.route.method, args, kwargs)
            if _is_awaitable(type(output)):
                return self._finish_later(output)
            parts = self._finish(output)
            if self._form_in_doubt:
                self._compare_with(self._trial())
            return parts
        finally:
            self.seconds = time.perf_counter() - started

    async def _finish_later(self, output: Awaitable[Nest]) -> list[Part]:
        parts = self._finish(await awaited(output))
        if self._form_in_doubt:
            trial_output = None
            with contextlib.suppress(Exception):
                trial_output = await awaited(self._trial())
            self._compare_with(trial_output)
        return parts

    def _finish(self, output: Nest) -> list[Part]:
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
                form = self.route.method, self.route.plan.description, plan.description
                seen_at = self._sizes.get(form)
                if seen_at != _TRUSTED and not seen_at == self.rows == 1:
                    self._note_size(form, plan)
                payloads = plan.write_columns(columns, self.counts)
                for index, count in enumerate(self.counts):
                    parts.append(Part(count, number, plan, payloads[index]))
        except RequestError as error:
            raise BadOutput(f"{self.label} returned a bad output: {error}") from None
        return parts

    def _note_size(self, form: Hashable, output: Plan) -> None:
        if len(self._sizes) >= _MOST_FORMS:
            self._sizes.clear()
        if self._sizes.setdefault(form, self.rows) != self.rows:
            self._sizes[form] = _TRUSTED
        elif self.rows > 1 and self._needs_trial(output):
            self._form_in_doubt = form

    def _needs_trial(self, output: Plan) -> bool:
        """Other models may be costly to run again, as one that calls a remote service is.

        So they are spared if their output is one array, and no axis could pass for the rows.
        """
        inputs = self.route.plan
        if self.version.traits.computes_only or len(output.leaves) != 1 or not inputs.stacks:
            return True
        return any(self.rows in leaf.shape for leaf in [*inputs.leaves, *output.leaves])

    def _trial(self) -> Nest:
        """The model's output for another number of rows, or None if it takes only this number."""
        calls = self._calls()
        options = decode([self.route.options]) if self.route.options else {}
        # A model may fail on a single row, as one that squeezes its output does.
        for rows in [[0, 1]] if self.rows > 2 else [[0], [0, 1, 0]]:
            with contextlib.suppress(Exception):
                args, kwargs = self._joined([calls[row] for row in rows])
                model = self._model_for_trial(rows)
                return model.run(self.route.method, args, dict(**kwargs, **options))
        return None

    def _model_for_trial(self, rows: list[int]) -> Runs:
        return self._model

    def _compare_with(self, trial_output: Nest) -> None:
        for leaf in leaves(trial_output):
            if tuple(getattr(leaf, "shape", ()))[:1] == (self.rows,):
                raise BadOutput(
                    f"{self.label} returned a bad output: every leaf needs the rows as its "
                    f"leading axis, but one keeps its length of {self.rows} for other rows"
                )
        self._sizes[self._form_in_doubt] = _TRUSTED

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
        return self._joined(self._calls())

    def _joined(self, calls: list[Nest]) -> tuple[tuple[Nest, ...], dict[str, Nest]]:
        collate = self._hooks.collate_for(self.route.method)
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
