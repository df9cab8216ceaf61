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
class _Work:
    op: str
    run: Callable[[], Nest]
    size: int = 0
    """The bytes of the request."""
    n: int = 0
    """How many items a sample draws."""
    steps: int = 1
    """The steps in each window of a sample."""
    needed: int = 0
    """How many items the replay must hold for a sample."""
    future: asyncio.Future[Nest] = dataclasses.field(default_factory=asyncio.Future)


class ServedReplay:
    def __init__(self, replay: Replay, message_bytes: int) -> None:
        self.replay = replay
        self._message_bytes = message_bytes
        self._ratio = Ratio(inserts=len(replay))
        self._arrived: deque[_Work] = deque()
        """Requests that came while a thread was running another."""
        self._adds: OrderedDict[_Work, None] = OrderedDict()
        self._samples: dict[_Work, None] = {}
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
        return self._submit(_Work(request.op, self.replay.size))

    def prioritize(self, request: Request) -> asyncio.Future[Nest]:
        body = request.read(ReplayPrioritize)
        run = functools.partial(self.replay.prioritize, body.ids, body.priorities)
        return self._submit(_Work(request.op, run, request.size))

    def add(self, request: Request) -> asyncio.Future[Nest]:
        run = functools.partial(self._add, request.read(ReplayAdd))
        return self._submit(_Work(request.op, run, request.size))

    def sample(self, request: Request) -> asyncio.Future[Nest]:
        body = request.read(ReplaySample)
        needed = self.replay.needs(body.n, body.beta, body.window, body.min_size)
        n = operator.index(body.n)
        steps = 1 if body.window is None else 1 + sum(map(operator.index, body.window))
        self.replay.storage.check_sample(n, steps, self._message_bytes)
        self._ratio.note_request(n, needed)
        run = functools.partial(self._sample, body, n, steps)
        return self._submit(_Work(request.op, run, n=n, steps=steps, needed=needed))

    def restore(self, state: dict[str, Any], consume: bool) -> None:
        ratio = Ratio(**state["ratio"])
        self.replay.load_state_dict(state, consume=consume)
        self._ratio = ratio

    def state(self) -> dict[str, Any]:
        """The replay's state, for a checkpoint. Call it only while no thread is using the replay.

        A large replay is not copied, so a later add would change the state.
        """
        state = self.replay.state_dict(as_bytes=True) | {"ratio": dataclasses.asdict(self._ratio)}
        if self.replay.nbytes <= _COPIED_BYTES:
            state["batches"] = map_leaves(lambda view: view.copy(), state["batches"])
        return state

    @contextmanager
    def saved(self) -> Iterator[asyncio.Future[Nest]]:
        """A future of the state after all earlier requests. It stays valid inside the context."""
        work = _Work(Op.CHECKPOINT, self.state)
        try:
            yield self._submit(work)
        finally:
            work.future.cancel()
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

    def _submit(self, work: _Work) -> asyncio.Future[Nest]:
        self._arrived.append(work)
        self._advance()
        if not work.future.done():
            work.future.add_done_callback(lambda _: self._forget(work))
        return work.future

    def _forget(self, work: _Work) -> None:
        self._adds.pop(work, None)
        self._samples.pop(work, None)

    def _advance(self) -> None:
        while not self._is_busy:
            if work := self._next_waiting():
                self._start(work)
            elif self._arrived:
                self._admit(self._arrived.popleft())
            else:
                return

    def _admit(self, work: _Work) -> None:
        if work.future.done():
            return
        if work.op == Op.REPLAY_ADD:
            self._adds[work] = None
        elif work.op == Op.REPLAY_SAMPLE:
            self._samples[work] = None
        else:
            self._start(work)

    def _next_waiting(self) -> _Work | None:
        ratio = self.replay.samples_per_insert
        size = len(self.replay)
        for work in self._samples:
            if size >= work.needed and (not ratio or self._ratio.may_sample(ratio, work.n)):
                del self._samples[work]
                return work
        if not self._adds or self._adds_paused:
            return None
        if ratio and not self._ratio.may_add(ratio, size, self.replay.capacity):
            return None
        work, _ = self._adds.popitem(last=False)
        return work

    def _start(self, work: _Work) -> None:
        if work.future.done():
            return
        if work.op == Op.CHECKPOINT and self.replay.nbytes > _COPIED_BYTES:
            self._adds_paused = True
        if self._bytes_moved(work) <= _LOOP_BYTES:
            resolve(work.future, *outcome_of(work.run))
            return
        self._is_busy = True
        thread = Threads("replay")
        thread.start(work.run, functools.partial(self._on_thread_done, work))
        thread.dismiss()

    def _bytes_moved(self, work: _Work) -> int:
        if work.op == Op.REPLAY_SAMPLE:
            return self.replay.storage.sample_bytes(work.n, work.steps)
        return self.replay.nbytes if work.op == Op.CHECKPOINT else work.size

    def _on_thread_done(self, work: _Work, result: Nest, error: Exception | None) -> None:
        resolve(work.future, result, error)
        self._is_busy = False
        self._advance()
