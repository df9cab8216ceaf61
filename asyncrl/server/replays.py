"""A served replay: its requests run one at a time, and adds and samples wait their turn.

Requests are admitted in the order in which they came. A large request runs in a thread while the
others wait, so each sees the replay of one moment.

A sample then waits until the replay has enough items. With `samples_per_insert`, whichever side is
ahead waits for the other as well. Adds also wait while a checkpoint is reading a replay that is too
large to copy. After each change, `_advance` runs every request that now may run.
"""

import asyncio
import dataclasses
import functools
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asyncrl.concurrency.tasks import resolve
from asyncrl.concurrency.threads import Threads, outcome_of
from asyncrl.nests.nest import Nest, map_leaves
from asyncrl.nests.pieces import encode_in_pieces
from asyncrl.protocol.bodies import ReplayAdd, ReplayPrioritize, ReplaySample
from asyncrl.protocol.messages import Op
from asyncrl.protocol.server_session import Request
from asyncrl.protocol.stats import ReplayStats
from asyncrl.replay.buffer import Replay
from asyncrl.replay.ratio import Ratio

_LOOP_BYTES = 256 << 10  # A request that moves more than this runs in a thread.
_COPIED_BYTES = 64 << 20  # A checkpoint copies a replay up to this size, and pauses a larger one.


@dataclasses.dataclass(eq=False, slots=True)
class _Job:
    op: str
    run: Callable[[], Nest]
    size: int = 0
    """The bytes of the request."""
    n: int = 0
    """How many items a sample draws."""
    steps: int = 1
    """In each of a sample's windows."""
    needed: int = 0
    """How many items the replay must hold for a sample."""
    future: asyncio.Future[Nest] = dataclasses.field(default_factory=asyncio.Future)


class ServedReplay:
    def __init__(self, replay: Replay, message_bytes: int) -> None:
        self.replay = replay
        self._message_bytes = message_bytes
        self._ratio = Ratio(inserts=len(replay))
        self._arrived: deque[_Job] = deque()
        """Requests that came while a thread was at work."""
        self._adds: OrderedDict[_Job, None] = OrderedDict()
        self._samples: dict[_Job, None] = {}
        self._is_busy = False
        self._adds_paused = False

    def stats(self) -> ReplayStats:
        return ReplayStats(
            size=len(self.replay),
            capacity=self.replay.capacity,
            bytes=self.replay.nbytes,
            inserts=self._ratio.inserts,
            samples=self._ratio.samples,
            waiting_adds=len(self._adds),
            waiting_samples=len(self._samples),
        )

    def size(self, request: Request) -> asyncio.Future[Nest]:
        return self._submit(_Job(request.op, self.replay.size))

    def prioritize(self, request: Request) -> asyncio.Future[Nest]:
        body = request.read(ReplayPrioritize)
        run = functools.partial(self.replay.prioritize, body.ids, body.priorities)
        return self._submit(_Job(request.op, run, request.size))

    def add(self, request: Request) -> asyncio.Future[Nest]:
        run = functools.partial(self._add, request.read(ReplayAdd))
        return self._submit(_Job(request.op, run, request.size))

    def sample(self, request: Request) -> asyncio.Future[Nest]:
        body = request.read(ReplaySample)
        needed = self.replay.needs(body.n, body.beta, body.window, body.min_size)
        n = operator.index(body.n)
        steps = 1 if body.window is None else 1 + sum(map(operator.index, body.window))
        self.replay.storage.check_sample(n, steps, self._message_bytes)
        self._ratio.note_request(n, needed)
        run = functools.partial(self._sample, body, n, steps)
        return self._submit(_Job(request.op, run, n=n, steps=steps, needed=needed))

    def restore(self, state: dict[str, Any], consume: bool) -> None:
        ratio = Ratio(**state["ratio"])
        self.replay.load_state_dict(state, consume=consume)
        self._ratio = ratio

    def state(self) -> dict[str, Any]:
        """No thread may be at work, as on a serial loop. Adds change a large replay's state."""
        state = self.replay.state_dict(as_bytes=True) | {"ratio": dataclasses.asdict(self._ratio)}
        if self.replay.nbytes <= _COPIED_BYTES:
            state["batches"] = map_leaves(lambda view: view.copy(), state["batches"])
        return state

    @contextmanager
    def saved(self) -> Iterator[asyncio.Future[Nest]]:
        """The state after the requests that have come. It stays so until the context ends."""
        job = _Job(Op.CHECKPOINT, self.state)
        try:
            yield self._submit(job)
        finally:
            job.future.cancel()
            self._adds_paused = False
            self._advance()

    # The work, which may run in a thread

    def _add(self, body: ReplayAdd) -> Nest:
        before = self.replay.storage.stop
        ids: Nest = None
        match body.form:
            case "item":
                ids = self.replay.add(body.items, body.priorities)
            case "many":
                ids = self.replay.add_many(body.items, body.priorities)
            case "episode":
                ids = self.replay.add_episode(body.items, body.priorities)
            case "buffer":
                self.replay.add_state(body.items)
        self._ratio.inserts += self.replay.storage.stop - before
        return ids

    def _sample(self, body: ReplaySample, n: int, steps: int) -> Nest:
        storage = self.replay.storage
        with storage.limiting_sample(n, steps, self._message_bytes):
            drawn = self.replay.sample(n, body.beta, window=body.window, min_size=body.min_size)
        reply: Nest = tuple(drawn)
        if storage.sample_bytes(n, steps) > _LOOP_BYTES:
            reply = encode_in_pieces(reply, depth=2)  # The loop would do it item by item.
        self._ratio.samples += n
        return reply

    # Whose turn it is

    def _submit(self, job: _Job) -> asyncio.Future[Nest]:
        self._arrived.append(job)
        self._advance()
        if not job.future.done():
            job.future.add_done_callback(lambda _: self._forget(job))
        return job.future

    def _forget(self, job: _Job) -> None:
        self._adds.pop(job, None)
        self._samples.pop(job, None)

    def _advance(self) -> None:
        while not self._is_busy:
            if job := self._next_waiting():
                self._start(job)
            elif self._arrived:
                self._admit(self._arrived.popleft())
            else:
                return

    def _admit(self, job: _Job) -> None:
        if job.future.done():
            return
        if job.op == Op.REPLAY_ADD:
            self._adds[job] = None
        elif job.op == Op.REPLAY_SAMPLE:
            self._samples[job] = None
        else:
            self._start(job)

    def _next_waiting(self) -> _Job | None:
        ratio = self.replay.samples_per_insert
        size = len(self.replay)
        for job in self._samples:
            if size >= job.needed and (not ratio or self._ratio.may_sample(ratio, job.n)):
                del self._samples[job]
                return job
        if not self._adds or self._adds_paused:
            return None
        if ratio and not self._ratio.may_add(ratio, size, self.replay.capacity):
            return None
        job, _ = self._adds.popitem(last=False)
        return job

    def _start(self, job: _Job) -> None:
        if job.future.done():
            return
        if job.op == Op.CHECKPOINT and self.replay.nbytes > _COPIED_BYTES:
            self._adds_paused = True
        if self._bytes_moved(job) <= _LOOP_BYTES:
            resolve(job.future, *outcome_of(job.run))
            return
        self._is_busy = True
        thread = Threads("replay")
        thread.start(job.run, functools.partial(self._on_thread_done, job))
        thread.dismiss()

    def _bytes_moved(self, job: _Job) -> int:
        if job.op == Op.REPLAY_SAMPLE:
            return self.replay.storage.sample_bytes(job.n, job.steps)
        return self.replay.nbytes if job.op == Op.CHECKPOINT else job.size

    def _on_thread_done(self, job: _Job, result: Nest, error: Exception | None) -> None:
        resolve(job.future, result, error)
        self._is_busy = False
        self._advance()
