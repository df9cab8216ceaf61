"""A server's directory: restoring from its last checkpoint, and taking new ones.

At the start, the last checkpoint is read whole. Each key and replay claims its part when it is
added, which may be much later. What is still *unclaimed* goes into new checkpoints as it is.

To take a checkpoint, the state of one moment is fixed on the loop: the committed versions are
held, and the store and the replays are copied or paused. A thread then writes it, while calls go
on.
"""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path

from asyncrl.checkpoints.counter import DurableCounter
from asyncrl.checkpoints.folder import add_checkpoint, newest_checkpoint
from asyncrl.checkpoints.format import Checkpoint
from asyncrl.concurrency.serial import is_serial
from asyncrl.concurrency.threads import in_thread
from asyncrl.errors import CheckpointError, RequestError
from asyncrl.files import lock
from asyncrl.log import log
from asyncrl.models.model import Weights
from asyncrl.nests.nest import Nest
from asyncrl.server.inference.key import Key, weights_of
from asyncrl.server.replays import ServedReplay


class Archive:
    def __init__(self, directory: Path | None, keep: int) -> None:
        self.directory = directory
        self._keep = keep
        self.restored_from: Path | None = None
        self.unclaimed = Checkpoint({}, {}, {})
        """The restored keys and replays that are not bound yet. New checkpoints keep them."""
        self.hooks: list[Callable[[dict[str, Nest]], object]] = []
        self._versions = DurableCounter()
        self._lock: int | None = None
        self._writing: asyncio.Task[str] | None = None

    def start_from(self, checkpoint: Checkpoint) -> None:
        self.unclaimed = checkpoint
        self.restored_from = checkpoint.path

    async def open(self) -> None:
        if self.directory is None:
            return
        self._lock = await lock(self.directory, ".server.lock")
        self._versions = DurableCounter(self.directory, "versions")
        if checkpoint := await in_thread("checkpoint", newest_checkpoint, self.directory):
            log.info("restoring", checkpoint=str(checkpoint.path))
            self.start_from(checkpoint)

    async def close(self) -> None:
        try:
            if self._writing:
                await asyncio.wait([self._writing])
        finally:
            self._versions.close()
            if self._lock is not None:
                os.close(self._lock)

    def restore_key(self, key: Key) -> None:
        key.version_counter = self._versions
        if key.name not in self.unclaimed.weights:
            return
        try:
            key.restore(self.unclaimed.weights[key.name], self.unclaimed.versions[key.name])
        except RequestError as error:
            raise CheckpointError(
                f"cannot restore {key.name!r} from {self.restored_from}: {error}"
            ) from None
        del self.unclaimed.weights[key.name], self.unclaimed.versions[key.name]

    def restore_replay(self, name: str, served: ServedReplay) -> None:
        if name in self.unclaimed.replays:
            try:
                # A checkpoint that is being written may be reading the state.
                served.restore(self.unclaimed.replays[name], consume=not self._writing)
            except (RequestError, LookupError, TypeError, ValueError, AttributeError) as error:
                raise CheckpointError(
                    f"cannot restore the replay {name!r} from {self.restored_from}: {error}"
                ) from None
        eras = self.unclaimed.replays.pop(name, {}).get("eras", [(0, -1)])
        _, last_era = eras[-1]
        counter = DurableCounter(self.directory, "replays", block=0)
        served.replay.begin_era(counter.take(after=last_era))

    def check(self, name: object) -> None:
        if self.directory is None:
            raise RequestError("this server takes no checkpoints; start it with directory=")
        if not isinstance(name, str | None):
            raise RequestError(f"a checkpoint's name is a string, not {name!r}")

    async def idle(self) -> None:
        while self._writing:
            await asyncio.wait([self._writing])

    async def take(
        self,
        keys: Iterable[Key],
        replays: Mapping[str, ServedReplay],
        store: Mapping[str, Nest],
        name: str | None,
    ) -> str:
        """Capture the current state, and write it while calls go on. Await `idle` first."""
        assert self.directory is not None
        store = dict(store)
        for hook in self.hooks:
            hook(store)
        versions = {key: key.committed for key in keys if key.has_weights}
        numbers = {key.name: version.number for key, version in versions.items()}
        checkpoint = dataclasses.replace(
            self.unclaimed,
            weights=dict(self.unclaimed.weights),
            versions=self.unclaimed.versions | numbers,
            store=store,
            replays=dict(self.unclaimed.replays),
            name=name,
        )
        if is_serial():  # In one turn of the loop, so that the run repeats whenever this comes.
            checkpoint.weights |= {key.name: weights_of(one.model) for key, one in versions.items()}
            checkpoint.replays |= {name: replay.state() for name, replay in replays.items()}
            return str(add_checkpoint(self.directory, checkpoint, self._keep))
        holds = contextlib.ExitStack()
        states = {name: holds.enter_context(replay.saved()) for name, replay in replays.items()}
        copies = {key.name: key.copy_weights(version) for key, version in versions.items()}
        self._writing = asyncio.create_task(self._write(checkpoint, copies, states))

        def finish(_: object) -> None:
            self._writing = None
            holds.close()

        self._writing.add_done_callback(finish)
        return await asyncio.shield(self._writing)

    async def _write(
        self,
        checkpoint: Checkpoint,
        copies: Mapping[str, Awaitable[Weights]],
        replays: Mapping[str, Awaitable[Nest]],
    ) -> str:
        assert self.directory is not None
        weights = await asyncio.gather(*copies.values())
        checkpoint.weights.update(zip(copies, weights, strict=True))
        checkpoint.replays.update({name: await state for name, state in replays.items()})
        return str(
            await in_thread("checkpoint", add_checkpoint, self.directory, checkpoint, self._keep)
        )
