"""Batches that never end."""

import asyncio
import math
import threading
import time
import types

import pytest
from fakes import stat_is, until
from proxy import Proxy

import asyncrl
from asyncrl.server.inference import batch, batcher, recovery


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_hung_row_fails_alone(server, client, kind, monkeypatch):
    def blocking(x):
        if (x < 0).any():
            hung.append(len(x))
            freed.wait(60)
        return 2 * x

    async def awaiting(x):
        if (x < 0).any():
            hung.append(len(x))
            await asyncio.Event().wait()
        return 2 * x

    monkeypatch.setattr(recovery, "_HUNG_SECONDS", 0.1)
    hung, freed = [], threading.Event()
    server.bind("f", blocking if kind == "sync" else awaiting, min_batch=5, max_wait=math.inf)
    try:
        async with asyncrl.connect(server.address) as other:
            calls = [asyncio.create_task(client.call("f", x)) for x in (1, -1, 2, 3)]
            calls.append(asyncio.create_task(other.call("f", 4)))
            await until(lambda: hung)
            server.configure("f", min_batch=1)
            calls.append(asyncio.create_task(other.call("f", 5)))
            calls.pop(1).cancel()
            assert await asyncio.gather(*calls) == [2, 4, 6, 8, 10]
            assert hung == [5]
    finally:
        freed.set()


async def test_a_hung_row_is_withdrawn_again_when_its_message_goes_to_a_new_session(
    server, monkeypatch
):
    async def model(x):
        if (x < 0).any():
            await asyncio.Event().wait()
        return 2 * x

    monkeypatch.setattr(recovery, "_HUNG_SECONDS", 0.1)
    server.bind("f", model, min_batch=3, max_wait=math.inf)
    async with Proxy(server.address) as proxy, asyncrl.connect(proxy.address) as client:
        good, bad = (asyncio.create_task(client.call("f", x)) for x in (1, -1))
        await stat_is(client, "keys.f.waiting_rows", 2)
        bad.cancel()
        await until(lambda: b"model.withdraw" in proxy.seen)
        await anext(client.model("f").versions())  # It is answered after the withdrawal.
        server.session(client.id).end()
        server.configure("f", min_batch=1)
        assert await asyncio.wait_for(good, 30) == 2


@pytest.fixture
def clock(monkeypatch):
    """The batcher's, which a test puts forward by adding to `hours`."""
    clock = types.SimpleNamespace(hours=0)
    clock.perf_counter = lambda: time.perf_counter() + 3600 * clock.hours
    monkeypatch.setattr(batcher, "time", clock)
    monkeypatch.setattr(recovery, "time", clock)
    monkeypatch.setattr(batch, "time", clock)
    monkeypatch.setattr(recovery, "_HUNG_SECONDS", 0.1)
    return clock


async def test_a_long_hang_does_not_make_the_next_one_last_ten_times_as_long(server, client, clock):
    def model(x):
        if x[0] < 0:
            hung.append(freed := threading.Event())
            freed.wait(60)
        return x

    hung = []
    server.bind("f", model)
    for count in (1, 2):
        bad = asyncio.create_task(client.call("f", -1))
        await until(lambda count=count: len(hung) == count)
        bad.cancel()
        assert await asyncio.wait_for(client.call("f", 1), 30) == 1
        clock.hours += 1
        hung[-1].set()
        while (await client.stats())["keys"]["f"]["forward_seconds"] < 3600 * count:
            pass


async def test_one_slow_batch_does_not_make_a_later_hang_last_ten_times_as_long(
    server, client, clock
):
    async def model(x):
        if x[0] == 0:
            clock.hours += 1
        if x[0] < 0:
            hung.set()
            await asyncio.Event().wait()
        return x

    hung = asyncio.Event()
    server.bind("f", model)
    for x in range(20):
        await client.call("f", x)
    bad = asyncio.create_task(client.call("f", -1))
    await hung.wait()
    bad.cancel()
    assert await asyncio.wait_for(client.call("f", 1), 30) == 1


@pytest.mark.parametrize("ending", ["it returns", "a later batch is answered"])
async def test_stats_show_a_hung_pass_even_after_it_is_given_up(server, client, clock, ending):
    def model(x):
        if x[0] < 0:
            hung.set()
            freed.wait(60)
        return x

    def busy_seconds():
        return server.stats()["keys"]["f"]["busy_seconds_now"]

    hung, freed = threading.Event(), threading.Event()
    server.bind("f", model)
    await client.call("f", 1)
    assert busy_seconds() == 0.0
    try:
        bad = asyncio.create_task(client.call("f", -1))
        await until(hung.is_set)
        clock.hours += 1
        assert 3600 < (await client.stats())["keys"]["f"]["busy_seconds_now"] < 7200
        bad.cancel()
        await until(lambda: server._services.keys["f"].batcher._recovery.stuck)
        assert busy_seconds() > 3600
        if ending == "it returns":
            freed.set()
            await until(lambda: busy_seconds() == 0.0)
        else:
            await client.call("f", 1)
            assert busy_seconds() == 0.0
    finally:
        freed.set()
