"""A served replay's large requests: their memory, the loop, and their order."""

import asyncio
import threading
import tracemalloc

import numpy as np
import pytest
from fakes import assert_same, served, until

import asyncrl
from asyncrl import Replay
from asyncrl.concurrency.serial import SerialLoop

LIMIT = 1 << 20
FRAMES = np.arange(1, 9, dtype=np.uint8)[:, None].repeat(2_000_000, 1)


class Gated(Replay):
    """One method waits for a gate, and says whether it was off the loop."""

    def __init__(self, capacity, method):
        super().__init__(capacity, alpha=0)
        self.entered = threading.Event()
        self.gate = threading.Event()
        self.method = method

    def arm(self):
        real = getattr(self, self.method)

        def gated(*args, **kwargs):
            self.entered.set()
            assert threading.current_thread() is not threading.main_thread()
            self.gate.wait(60)
            return real(*args, **kwargs)

        setattr(self, self.method, gated)


def one_large_item():
    replay = Replay(1000, alpha=1)
    replay.add_many(["a"] * 999, 0)
    replay.add(bytes(50_000), 1)
    return replay


def holding(*items):
    replay = Replay(5000)
    for item in items:
        replay.add(item)
    return replay


@pytest.mark.parametrize(
    ("make", "window"),
    [
        (lambda: holding(np.uint8(1)), None),
        (lambda: holding(np.zeros(0)), (3, 3)),
        (lambda: holding(list(range(300))), None),
        (lambda: holding([{}] * 200, [[]] * 201), None),
        (lambda: holding([np.zeros(0)] * 20, "a"), (1, 1)),
        (lambda: holding(np.zeros(500), np.zeros(501)), None),
        (one_large_item, None),
    ],
)
async def test_a_sample_takes_no_more_memory_than_the_limit(monkeypatch, make, window):
    replay = make()
    peaks = []
    real = replay.sample

    def measured(*args, **kwargs):
        tracemalloc.start()
        try:
            return real(*args, **kwargs)
        finally:
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()

    monkeypatch.setattr(replay, "sample", measured)
    async with served(None, message_bytes=LIMIT) as (server, client):
        server.add_replay("r", replay)
        with pytest.raises(asyncrl.RequestError, match=r"over the limit message_bytes.*fewer"):
            for power in range(2, 20):
                await client.replay("r").sample(2**power, window=window, min_size=1)
    assert LIMIT / 8 < max(peaks) < 1.2 * LIMIT


async def test_a_numpy_count_does_not_overflow_the_limit(server, client):
    server.add_replay("r", holding(1.0))
    with pytest.raises(asyncrl.RequestError, match="message_bytes"):
        await client.replay("r").sample(np.int64(1 << 61), min_size=1)


async def test_a_sample_that_finds_no_memory_is_an_error():
    async with served(None, message_bytes=1 << 62) as (server, client):
        server.add_replay("r", holding(1.0))
        with pytest.raises(asyncrl.RequestError, match=r"no memory for replay\.sample"):
            await client.replay("r").sample(1 << 50, min_size=1)
        assert (await client.replay("r").sample(1)).items == [1.0]


@pytest.mark.parametrize(
    ("method", "request_"),
    [
        ("sample", lambda client: client.replay("r").sample(100_000)),
        ("add_many", lambda client: client.replay("r").add_many(np.zeros(100_000))),
        ("add_many", lambda client: client.replay("r").add_many(["ragged"] * 50_000)),
        ("add", lambda client: client.replay("r").add(FRAMES)),
        ("prioritize", lambda client: client.replay("r").prioritize(np.arange(100_000), 1)),
        ("state_dict", lambda client: client.checkpoint()),
    ],
)
async def test_a_large_request_does_not_hold_the_loop(tmp_path, method, request_):
    replay = Gated(100_000, method)
    async with asyncrl.Server(directory=tmp_path) as server, asyncrl.connect(server) as client:
        server.add_replay("r", replay)
        replay.add_many(np.zeros(100_000))
        replay.arm()
        large = asyncio.ensure_future(request_(client))
        await until(replay.entered.is_set)
        await client.store.set("answered", True)
        replay.gate.set()
        await large


async def test_requests_behind_a_large_sample_keep_their_order(tmp_path):
    gated = Gated(8, "sample")
    gated.arm()
    async with asyncrl.Server(directory=tmp_path) as server, asyncrl.connect(server) as client:
        server.add_replay("r", gated)
        replay = client.replay("r")
        await replay.add_many(FRAMES)
        requests = [
            replay.sample(8),
            replay.add_many(FRAMES[:2] + 10),
            replay.sample(8),
            replay.add(FRAMES[0] + 20),
        ]
        tasks = []
        for request in requests:
            tasks.append(asyncio.ensure_future(request))
            await client.stats()
        saving = asyncio.ensure_future(client.checkpoint())
        await client.stats()
        gated.gate.set()
        first, _, second, _ = await asyncio.gather(*tasks)
        saved = asyncrl.load_checkpoint(await saving).replays["r"]
    assert_same(first.items, FRAMES)
    assert_same(second.items, np.concatenate([FRAMES[2:], FRAMES[:2] + 10]))
    assert np.concatenate(saved["batches"])[:, -1].tolist() == [4, 5, 6, 7, 8, 11, 12, 21]


async def test_a_large_ragged_sample_arrives_as_it_was_added(server, client):
    items = [{"x": np.arange(n % 7 * 500), "name": (str(n), n)} for n in range(600)]
    replay = Replay(600, alpha=0)
    for item in ["evicted", *items]:
        replay.add(item)
    server.add_replay("r", replay)
    assert_same((await client.replay("r").sample(600)).items, items)


def test_large_requests_repeat_on_a_serial_loop():
    async def run():
        async with asyncrl.Server() as server, asyncrl.connect(server) as client:
            server.add_replay("r", Replay(100_000, seed=0))
            replay = client.replay("r")
            seen = []

            async def work(count):
                for _ in range(3):
                    ids = await replay.add_many(np.arange(count))
                    sample = await replay.sample(count)
                    seen.append((ids[0], sample.ids.sum(), asyncio.get_running_loop().time()))

            await asyncio.gather(work(60_000), work(5), work(20_000))
            return seen

    def once():
        with asyncio.Runner(loop_factory=SerialLoop) as runner:
            return runner.run(run())

    assert once() == once()
