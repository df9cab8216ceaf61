"""A batch whose rows have pasts. Its model gets those, and returns an entry beside its output."""

import contextlib
from collections.abc import Awaitable, Iterator

from asyncrl.concurrency.tasks import awaited
from asyncrl.errors import Error
from asyncrl.models.entries import BadEntry, BatchEntries, Block
from asyncrl.models.model import Model
from asyncrl.models.versions import Version
from asyncrl.nests.nest import Nest
from asyncrl.nests.plans import Plan
from asyncrl.protocol.frames import Part
from asyncrl.server.inference.backlog import Span
from asyncrl.server.inference.batch import BadOutput, Batch, Hooks, Runs
from asyncrl.server.inference.pasts import Pasts


class _ModelWithPasts:
    """Gives a model one batch's pasts, and keeps the entries that it returns."""

    def __init__(self, version: Version[Model], entries: BatchEntries, label: str) -> None:
        self._version = version
        self._entries = entries
        self._label = label

    def run(self, method: str, args: Nest, kwargs: Nest) -> Nest:
        model, entries = self._version.model, self._entries
        with self._naming_the_key():
            if self._version.traits.entry_arrays:  # It reads and keeps them, on its device.
                return model.run(method, args, kwargs | {"past": entries})
            result = model.run(method, args, kwargs | {"past": entries.read()})
            return (
                self._keep_later(result) if isinstance(result, Awaitable) else entries.keep(result)
            )

    async def _keep_later(self, result: Awaitable[Nest]) -> Nest:
        with self._naming_the_key():
            return self._entries.keep(await awaited(result))

    @contextlib.contextmanager
    def _naming_the_key(self) -> Iterator[None]:
        try:
            yield
        except BadEntry as error:
            raise BadOutput(f"{self._label} returned a bad result: {error}") from None


class BatchWithPasts(Batch):
    """If a row's past is lost, or the pool is full, it fails like any batch, and is halved."""

    def __init__(
        self, spans: list[Span], version: Version[Model], hooks: Hooks, pasts: Pasts
    ) -> None:
        super().__init__(spans, version, hooks, pasts.sizes)
        self._pasts = pasts
        try:
            self._entries = pasts.begin(spans)
        except Error as error:
            self.refusal = error.with_traceback(None)
        else:
            self._model = _ModelWithPasts(version, self._entries, self.label)

    def run(self) -> list[Part] | Awaitable[list[Part]] | None:
        if self.refusal:
            raise self.refusal
        try:
            return super().run()
        except Exception:
            if not self._entries.block.width:
                raise
        self._entries.block = Block(self._entries.parents)
        parts = super().run()
        # It failed only on the block. It may need contiguous arrays, as `view` does.
        self._entries.entries.arrays.has_blocks = False
        return parts

    def end(self, is_answered: bool) -> None:
        """Call it once, on the loop, when the batch has returned or is given up."""
        if not self.refusal:
            self._entries.is_void = not is_answered
            self._pasts.end(self._entries, self.spans if is_answered else [])

    def _model_for_trial(self, rows: list[int]) -> Runs:
        return _ModelWithPasts(self.version, self._entries.trial(rows), self.label)

    def _needs_trial(self, output: Plan) -> bool:
        shapes = [leaf.shape for leaf in self._pasts.history.leaves]
        return super()._needs_trial(output) or any(self.rows in shape for shape in shapes)
