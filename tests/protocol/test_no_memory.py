"""An allocation that fails, at each point of a request's way. It ends, and others go on."""

import asyncio
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
from fakes import stat_is

import asyncrl
from asyncrl.protocol.stream import PIECE_BYTES

CRAMPED_SERVER = """
import asyncio, resource, sys, asyncrl

async def limit():
    with open("/proc/self/statm") as statm:
        room = int(statm.read().split()[0]) * resource.getpagesize() + (60 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))

async def main():
    async with asyncrl.Server("tcp://127.0.0.1:0") as server:
        server.expose("limit", limit)
        server.bind("size", lambda rows: rows[:, 0])
        print(server.address, flush=True)
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


async def test_a_request_that_a_server_cannot_allocate_is_refused():
    command = [sys.executable, "-c", CRAMPED_SERVER]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        async with asyncrl.connect(child.stdout.readline().strip()) as client, asyncio.timeout(60):
            await client.model("size").many(np.zeros((1, 3)))
            await client.call("limit")
            large = np.zeros((1, 100 << 20), np.uint8)
            for request in (client.store.set("a", large), client.model("size").many(large)):
                with pytest.raises(asyncrl.RequestError, match="the server has no memory"):
                    await request
            await client.store.set("a", bytes(PIECE_BYTES + 1))
            assert await client.model("size").many(np.ones((1, 3))) == 1


@pytest.fixture
def fail_once(monkeypatch):
    """Makes the first call of a function raise, or the first whose arguments pass a test."""

    def patch(name, when=lambda *_: True, error=MemoryError):
        def failing(*args, **kwargs):
            if not failed and when(*args):
                failed.append(name)
                raise error
            return original(*args, **kwargs)

        original = pkgutil.resolve_name(name)
        monkeypatch.setattr(name, failing)

    failed = []
    yield patch
    assert failed


@pytest.mark.parametrize(
    "place",
    [
        "asyncrl.protocol.pending.PendingRows.pack",
        "asyncrl.nests.plans.Packed.open",
        "asyncrl.protocol.server_session.answer_chunks",
    ],
)
async def test_a_call_fails_with_the_cause(server, client, fail_once, place):
    server.bind("f", lambda x: x)
    await client.call("f", 1)
    fail_once(place)
    async with asyncio.timeout(20):
        with pytest.raises(asyncrl.SessionLost, match="has no memory"):
            await client.call("f", 1.5)
        assert await client.call("f", 2.5) == 2.5


async def test_a_key_whose_thread_cannot_start_says_so(server, client, fail_once):
    server.bind("f", lambda x: x)
    fail_once(
        "asyncrl.concurrency.threads.start_thread",
        lambda name, *_: name == "f",
        RuntimeError("can't start new thread"),
    )
    async with asyncio.timeout(20):
        with pytest.raises(asyncrl.RemoteError, match="can't start new thread"):
            await client.call("f", 1)
        assert await client.call("f", 2) == 2


@pytest.mark.parametrize(
    ("place", "when"),
    [
        ("asyncrl.protocol.server_session.encode_notice", lambda _, body, *__: type(body) is list),
        ("asyncrl.protocol.client_session.decode", lambda frames, _: len(frames) > 1),
        ("numpy.empty", lambda size, *_: size == 2 * PIECE_BYTES),
    ],
    ids=["to encode", "to decode", "to receive"],
)
async def test_an_item_whose_reply_finds_no_memory_stays_in_its_queue(
    server, client, fail_once, place, when
):
    server.add_queue("q")
    await client.queue("q").put(np.ones(2 * PIECE_BYTES, np.uint8))
    fail_once(place, when)
    async with asyncio.timeout(20):
        with pytest.raises(asyncrl.Error, match="has no memory"):
            await client.queue("q").get()
        await stat_is(client, "queues.q.size", 1)
        assert (await client.queue("q").get()).all()


@pytest.mark.parametrize(
    ("place", "when"),
    [
        ("asyncrl.protocol.stream._unbundle", lambda frame: b"increment" in bytes(frame)),
        ("asyncrl.protocol.stream._unbundle", lambda frame: b"result" in bytes(frame)),
        ("msgpack.packb", lambda value: type(value) is list and len(value) == 9),
    ],
    ids=["of requests", "of replies", "to be sent"],
)
async def test_a_bundle_that_finds_no_memory_leaves_no_request_hanging(
    client, fail_once, place, when
):
    await client.stats()
    fail_once(place, when)
    counts = asyncio.gather(
        *(client.store.increment("n") for _ in range(9)), return_exceptions=True
    )
    for outcome in await asyncio.wait_for(counts, 20):
        assert isinstance(outcome, asyncrl.SessionLost)
        assert "has no memory" in str(outcome)
    assert await client.store.increment("other") == 1
