"""One forward pass: from the rows of several messages to each message's results."""

import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from asyncrl.errors import RemoteError, RequestError
from asyncrl.models.model import Model
from asyncrl.nests.codec import decode
from asyncrl.nests.nest import Nest, leaves, snapshot
from asyncrl.nests.rows import as_batch, concatenate, cut, stack, unstack
from asyncrl.protocol.messages import EVERY_METHOD, Form
from asyncrl.server.inference.backlog import Span

Calls: TypeAlias = list[tuple[Any, ...]]
Collate: TypeAlias = Callable[[Calls], Any]
Split: TypeAlias = Callable[[Any, Calls], Any]
Results: TypeAlias = list[tuple[str, Nest]]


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


@dataclass
class Forward:
    """Each span's owner is a message's rows: a stacked `(args, kwargs)`, or a list of them."""

    label: str
    model: Model
    hooks: Hooks
    method: str
    options: bytes
    spans: list[Span[Nest]]
    seconds: float = 0.0

    def run(self) -> Results | Awaitable[Nest]:
        """Blocks. An async model's output is returned as it is, to await and pass to `finish`."""
        started = time.perf_counter()
        try:
            args, kwargs = self._inputs()
            if self.options:
                kwargs = dict(**kwargs, **decode([self.options]))
            output = self.model.run(self.method, args, kwargs)
            return output if inspect.isawaitable(output) else self.finish(output)
        finally:
            self.seconds = time.perf_counter() - started

    def finish(self, output: Nest) -> Results:
        """The results are copies, since a model may reuse its output buffers."""
        count = sum(stop - start for _, start, stop in self.spans)
        split = self.hooks.split_for(self.method)
        if split:
            output = list(split(output, [args for args, _ in self._calls()]))
            if len(output) != count:
                raise BadOutput(
                    f"split of {self.label} gave {len(output)} results for {count} calls"
                )
        results: Results = []
        done = 0
        try:
            output = output if split else as_batch(output, count)
            if len(self.spans) == 1 and not split:
                return [(Form.STACKED, snapshot(output))]
            for _, start, stop in self.spans:
                first, done = done, done + stop - start
                rows = output[first:done] if split else cut(output, first, done)
                results.append((Form.LISTED if split else Form.STACKED, snapshot(rows)))
        except RequestError as error:
            raise BadOutput(f"{self.label} returned a bad output: {error}") from None
        return results

    def describe_row(self) -> str:
        """The dtypes and shapes of the first row, for an error about it."""
        arrays = [leaf for leaf in leaves(self._calls()[:1]) if hasattr(leaf, "shape")]
        found = ", ".join(f"{array.dtype} {array.shape}" for array in arrays[:8])
        return f", given a row of {found}," if found else ""

    def _inputs(self) -> tuple[tuple[Nest, ...], dict[str, Nest]]:
        # Always copies: a model may write to its inputs, and a failed batch is run again.
        if not isinstance(self.spans[0].owner, list):
            parts = [cut(rows, start, stop) for rows, start, stop in self.spans]
            return concatenate(parts, getattr(self.model, "allocate", np.empty))
        calls = snapshot(self._calls())
        if collate := self.hooks.collate_for(self.method):
            batched = collate([args for args, _ in calls])
            args = batched if isinstance(batched, tuple) else (batched,)
            return args, _stack_alike([kwargs for _, kwargs in calls]) if calls else {}
        return _stack_alike(calls)

    def _calls(self) -> list[Nest]:
        calls: list[Nest] = []
        for rows, start, stop in self.spans:
            listed = isinstance(rows, list)
            calls += rows[start:stop] if listed else unstack(cut(rows, start, stop), stop - start)
        return calls


def _stack_alike(rows: list[Nest]) -> Nest:
    if isinstance(stacked := stack(rows), list):
        raise ValueError("rows of different shapes cannot be stacked")
    return stacked
