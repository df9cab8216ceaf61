"""Large rows between processes of one machine."""

import asyncio
import fcntl
import math
import os
import random
import struct
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from fakes import assert_same, free_address, stat_is, until
from wire_client import SHARED, WireClient, route

import asyncrl
from asyncrl.protocol import reception
from asyncrl.transport import fd_passing, shared_memory

pytestmark = pytest.mark.skipif(not fd_passing.SUPPORTED, reason="it needs Linux")
ROW = 100_000


def row(value, size=ROW):
    return np.full(size, value, np.uint8)


def extremes(x):
    return np.stack([x.min(1), x.max(1)], 1)


@pytest.fixture
def shared_bytes(monkeypatch):
    """The size of each message whose rows a server has read from shared memory."""
    sizes, read = [], reception._shared_chunks

    def counting(session, payload, size, row_bytes):
        sizes.append(size)
        return read(session, payload, size, row_bytes)

    monkeypatch.setattr(reception, "_shared_chunks", counting)
    return sizes


async def start_sharing(client, key="f"):
    await client.call(key, row(0))
    await until(lambda: client._router.first.terms.shared)


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
async def test_large_rows_stay_off_the_socket(scheme, tmp_path, shared_bytes):
    address = "tcp://127.0.0.1:0" if scheme == "tcp" else f"ipc://{tmp_path}/s"
    async with asyncrl.Server(address) as server, asyncrl.connect(server.address) as client:
        server.bind("f", lambda x: x)
        await start_sharing(client)
        model, dice = client.model("f"), np.random.default_rng(0)
        nest = {"a": dice.random((40, 30)).T, "b": (np.int16(3), None), "c": dice.random(999)}
        assert_same(await model(nest), nest)
        batch = {"a": dice.random((3, 500)), "b": np.arange(3)}
        assert_same(await model.many(batch), batch)
        assert await model(1.0) == 1
    assert shared_bytes == [8 * 1200 + 2 + 8 * 999, 3 * 4008]


@pytest.mark.parametrize("dtype", ["u1", ">f8", "datetime64[s]"])
async def test_a_lone_large_array_is_copied_at_once_in_any_order(
    server, client, shared_bytes, dtype
):
    server.bind("f", lambda x: x)
    await start_sharing(client)
    model, dice = client.model("f"), np.random.default_rng(0)
    square, other, wide = (dice.integers(200, size=(90, n)).astype(dtype) for n in (90, 90, 180))
    for array in (square, other.T, wide[:, ::2], wide[:, :90].copy()):
        expected = array.copy()
        reply = model(array)
        array[...] = 0
        np.testing.assert_array_equal(await reply, expected)
    assert shared_bytes == [square.nbytes] * 4


async def test_a_blocking_client_shares_memory_too(server, shared_bytes):
    def program():
        with asyncrl.connect_blocking(server.address) as client:
            while not shared_bytes and time.monotonic() < deadline:
                client.call("f", row(0))
            shared_bytes.clear()
            for value in range(20):
                assert list(client.call("f", row(value))) == [value, value]

    deadline = time.monotonic() + 20
    server.bind("f", extremes)
    await asyncio.to_thread(program)
    assert shared_bytes == [ROW] * 20


async def test_rows_use_the_socket_while_the_memory_is_full(
    server, client, shared_bytes, monkeypatch
):
    monkeypatch.setattr(shared_memory, "MEMORY_BYTES", 1 << 20)
    server.bind("f", extremes)
    await start_sharing(client)
    for _ in range(2):
        shared_bytes.clear()
        answers = await asyncio.gather(*[client.call("f", row(n)) for n in range(30)])
        assert [list(answer) for answer in answers] == [[n, n] for n in range(30)]
        assert sum(shared_bytes) == 10 * ROW


@pytest.mark.parametrize("refused", ["memfd_create", "posix_fallocate"])
async def test_rows_use_the_socket_where_the_system_gives_no_memory(
    server, client, shared_bytes, monkeypatch, refused
):
    def refuse(*_):
        asked.append(refused)
        raise OSError

    asked = []
    monkeypatch.setattr(os, refused, refuse)
    server.bind("f", extremes)
    while not asked:
        assert list(await client.call("f", row(1))) == [1, 1]
    assert list(await client.call("f", row(2))) == [2, 2]
    assert shared_bytes == []


async def test_rows_stay_right_while_slabs_are_reused_and_calls_are_cancelled(
    server, client, shared_bytes, monkeypatch
):
    def checking(x):
        torn.extend(x.min(1) != x.max(1))
        return extremes(x)

    async def caller(dice):
        for _ in range(40):
            value = dice.randrange(256)
            call = asyncio.create_task(client.call("f", row(value, dice.choice([ROW, 70_001]))))
            if dice.random() < 0.3:
                for _ in range(dice.randrange(8)):
                    await asyncio.sleep(0)
                call.cancel()
                await asyncio.wait([call])
            else:
                assert list(await call) == [value, value]

    torn = []
    monkeypatch.setattr(shared_memory, "MEMORY_BYTES", 4 << 20)
    server.bind("f", checking, max_batch=4)
    await start_sharing(client)
    await asyncio.gather(*(caller(random.Random(seed)) for seed in range(16)))
    assert not any(torn)
    assert sum(shared_bytes) > 4 * shared_memory.MEMORY_BYTES


async def test_the_model_never_sees_memory_that_a_cancelled_call_gave_back(server, client):
    def collate(calls):
        if calls[0][0][0] == 1:
            reading.set()
            go_on.wait(20)
        return np.stack([x for (x,) in calls])

    reading, go_on, seen = threading.Event(), threading.Event(), []
    server.bind("f", lambda x: seen.extend(x[:, 0]) or x[:, 0], collate=collate)
    await client.model("f").many(row(0)[None])
    await until(lambda: client._router.first.terms.shared)
    call = asyncio.create_task(client.model("f").many(row(1)[None]))
    await until(reading.is_set)
    call.cancel()
    await asyncio.wait([call])
    await until(lambda: not client._router.first.calls.requests.sent)
    go_on.set()
    assert await client.model("f").many(row(2)[None]) == [2]
    assert seen == [0, 2]


async def test_shared_rows_are_sent_again_to_a_server_that_has_restarted(shared_bytes):
    address = free_address()
    first = await asyncrl.Server(address).__aenter__()
    async with asyncrl.connect(address) as client:
        first.bind("f", extremes)
        await start_sharing(client)
        first.configure("f", min_batch=9, max_wait=math.inf)
        calls = asyncio.gather(*[client.call("f", row(n)) for n in range(3)])
        await stat_is(client, "keys.f.waiting_rows", 3)
        await first.__aexit__()
        second = asyncrl.Server(address)
        second.bind("f", extremes)
        async with second:
            assert [list(answer) for answer in await calls] == [[n, n] for n in range(3)]
            await start_sharing(client)
            assert list(await client.call("f", row(7))) == [7, 7]
    assert sum(shared_bytes) == 4 * ROW


async def test_memory_that_could_shrink_and_rows_outside_it_are_refused(server):
    def talk():
        with (
            WireClient(server.address) as wire,
            open(os.memfd_create("rows", os.MFD_ALLOW_SEALING), "wb", buffering=0) as memory,
        ):

            def call(offset, length):
                definition, run = (
                    route("f", ["array", "|u1", [4]]),
                    struct.pack("<2Q", offset, length),
                )
                return wire.call(1, definition, 1, run, flags=SHARED)[0][3]

            memory.write(b"abcdefgh")
            wire.share(memory.fileno())
            with pytest.raises(RuntimeError, match="shares none"):
                call(0, 4)
            fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
            wire.share(memory.fileno())
            wire.receive("shared")
            assert call(2, 4) == b"cdef"
            for run in [(6, 4), (2**64 - 1, 4), (0, 8), (0, 0)]:
                with pytest.raises(RuntimeError, match="inside the shared memory"):
                    call(*run)

    server.bind("f", lambda x: x)
    await asyncio.to_thread(talk)


CALLER = """
import sys, numpy, asyncrl
with asyncrl.connect_blocking(sys.argv[1]) as client:
    while True:
        client.call("f", numpy.zeros(100_000, "u1"))
"""


async def test_a_killed_client_leaves_no_file_and_no_mapping(tmp_path, shared_bytes):
    def mappings():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "asyncrl-rows" in line}

    before = mappings()
    async with asyncrl.Server("tcp://127.0.0.1:0", session_timeout=1) as server:
        server.bind("f", extremes)
        command, env = ["-c", CALLER, server.address], os.environ | {"TMPDIR": str(tmp_path)}
        caller = await asyncio.create_subprocess_exec(sys.executable, *command, env=env)
        try:
            await until(lambda: shared_bytes)
            assert mappings() - before
            assert "/dev/shm" not in Path(f"/proc/{caller.pid}/maps").read_text()
        finally:
            caller.kill()
            await caller.wait()
        await until(lambda: not mappings() - before)
    assert list(tmp_path.iterdir()) == []


def test_memory_that_rows_of_one_size_have_used_is_free_for_any_other():
    memory = shared_memory.SharedMemory()
    for size in (33 << 20, 28_224, 7 << 20, 28_224, 60 << 20):
        places = [memory.reserve(size) for _ in range(max(1, (50 << 20) // size))]
        assert None not in places
        offsets = sorted(offset for _, offset, _ in places)
        assert all(np.diff([*offsets, shared_memory.MEMORY_BYTES]) >= size)
        del places
