"""What a call costs, counted in lines and Python calls, which a busy machine does not change."""

import asyncio
import contextlib
import math
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from fakes import served, stat_is

import asyncrl

PACKAGE = str(Path(asyncrl.__file__).parent)


def is_ours(frame):
    return frame is not None and frame.f_code.co_filename.startswith(PACKAGE)


@contextlib.contextmanager
def counting_lines():
    """Yields a list, with an item for each line of asyncrl that this thread runs."""

    def trace(frame, event, _):
        if event == "call" and not is_ours(frame):
            return None
        lines.append(event)
        return trace

    lines, former = [], sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(former)


async def wait_on_thresholds(_, client, count):
    waits = asyncio.gather(*(client.store.wait("n", at_least=n + 1) for n in range(count)))
    for _ in range(count):
        await client.store.increment("n")
    await waits


async def wait_on_nan(_, client, count):
    waits = asyncio.gather(*(client.store.wait("n", equals=(math.nan,)) for _ in range(count)))
    for _ in range(count):
        await client.store.set("n", (math.nan,))
    waits.cancel()
    await asyncio.gather(waits, return_exceptions=True)


async def wait_to_put(server, client, count):
    server.add_queue("q", 1)
    puts = asyncio.gather(*map(client.queue("q").put, range(count)))
    for _ in range(count):
        await client.queue("q").get()
    await puts


async def wait_in_buckets(server, client, count):
    server.bind("f", lambda x: x, min_batch=2, max_wait=math.inf)
    first = asyncio.gather(*(client.call("f", np.zeros(n, bool)) for n in range(count)))
    for n in range(count):
        await client.call("f", np.zeros(n, bool))
    await first


async def wait_and_leave(server, client, count):
    server.add_queue("q", 1)
    gets = [asyncio.create_task(client.queue("q").get()) for _ in range(count)]
    await stat_is(client, "queues.q.waiting_gets", count)
    for get in reversed(gets):
        get.cancel()
    await stat_is(client, "queues.q.waiting_gets", 0)


@pytest.mark.parametrize(
    ("waiting", "credit"),
    [
        (wait_on_thresholds, 1 << 25),
        (wait_on_nan, 1 << 25),
        (wait_to_put, 1 << 25),
        (wait_to_put, 5000),
        (wait_in_buckets, 1 << 25),
        (wait_and_leave, 1 << 25),
    ],
)
async def test_the_work_for_each_waiting_call_does_not_grow_with_their_number(waiting, credit):
    work = []
    for count in (30, 240):
        async with served(None, credit_bytes=credit) as (server, client):
            with counting_lines() as lines:
                await waiting(server, client, count)
        work.append(len(lines) / count)
    assert work[1] < 1.05 * work[0]


async def test_a_message_costs_few_python_calls(server, client):
    """Those of asyncrl, and those that it makes. Unlike a time, their least has no noise."""

    def profile(frame, event, _):
        if event == "call" and (is_ours(frame) or is_ours(frame.f_back)):
            calls.append(frame.f_code.co_qualname)

    calls, rounds = [], []
    server.bind("f", lambda x: x)
    model, x = client.model("f"), np.ones(4, np.float32)
    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        for _ in range(20):
            calls.clear()
            await model(x)
            rounds.append(calls.copy())
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    fewest = min(rounds, key=len)
    assert "Batch.run" in fewest
    assert len(fewest) <= 108, " ".join(fewest)
