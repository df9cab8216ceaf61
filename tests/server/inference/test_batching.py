"""When batches start, and whose rows are in them."""

import asyncio
import dataclasses
import math
import threading

import numpy as np
import pytest
from fakes import Scale, stat_is, until

import asyncrl
from asyncrl.protocol.server_session import CallMessage
from asyncrl.server.inference.backlog import Backlog, Batching


def recording(sizes):
    return lambda x: sizes.append(len(x)) or x


async def test_min_batch_holds_rows_back_until_it_is_full_or_reconfigured(server, client):
    server.bind("f", recording(sizes := []), min_batch=4, max_batch=4, max_wait=math.inf)
    calls = [asyncio.create_task(client.call("f", i)) for i in range(7)]
    await asyncio.wait(calls[:4])
    await stat_is(client, "keys.f.waiting_rows", 3)
    assert sizes == [4]
    server.configure("f", min_batch=3)
    assert await asyncio.gather(*calls) == list(range(7))
    assert sizes == [4, 3]


async def test_a_batch_that_never_fills_runs_after_max_wait(server, client):
    server.bind("f", recording(sizes := []), min_batch=100, max_wait=0.02)
    assert await client.call("f", 1) == 1
    assert sizes == [1]
    assert server.stats()["keys"]["f"]["wait_seconds"] > 0.0199


async def test_the_tail_of_many_is_not_held_back(server, client):
    server.bind("f", recording(sizes := []), min_batch=4, max_batch=4, max_wait=math.inf)
    assert list(await client.model("f").many(np.arange(10))) == list(range(10))
    assert sizes == [4, 4, 2]


async def test_credit_always_lets_a_batch_fill():
    async with asyncrl.Server(limits=asyncrl.Limits(credit_bytes=1)) as server:
        server.bind("f", lambda x: x[:, 0], min_batch=6, max_wait=math.inf)
        async with asyncrl.connect(server) as client:
            rows = [np.full(1 << 19, i) for i in range(6)]  # each a message of its own
            assert await asyncio.gather(*map(client.model("f"), rows)) == list(range(6))


async def test_rows_of_several_clients_share_a_batch(server, client):
    server.bind("f", recording(sizes := []), min_batch=2, max_wait=math.inf)
    async with asyncrl.connect(server.address) as other:
        assert await asyncio.gather(client.call("f", 1), other.call("f", 2)) == [1, 2]
    assert sizes == [2]


async def test_a_tick_travels_as_few_messages_and_at_least_two(server, client, monkeypatch):
    server.bind("f", lambda x: x)
    router, sent = client._router, []
    launch = router.launch
    monkeypatch.setattr(router, "launch", lambda rows: sent.append(rows.rows) or launch(rows))
    for _ in range(3):
        sent.clear()
        await asyncio.gather(*map(client.model("f"), range(200)))
    assert sent == [100, 100]


async def test_a_blocked_key_or_function_holds_up_nothing_else(server, client):
    def wait():
        entered.append(1)
        return gate.wait()

    gate, entered = threading.Event(), []
    server.bind("slow", lambda x: wait() and x)
    server.bind("fast", lambda x: x)
    server.expose("wait", wait)
    server.expose("open", gate.set)
    blocked = asyncio.gather(client.call("slow", 1), *(client.call("wait") for _ in range(50)))
    await until(lambda: len(entered) == 51)
    assert [await client.call("fast", i) for i in range(20)] == list(range(20))
    assert not blocked.done()
    assert await client.call("open") is None
    assert await blocked == [1] + [True] * 50


async def test_cancelled_rows_leave_the_server(server, client):
    server.bind("f", recording(sizes := []), min_batch=9, max_wait=math.inf)
    calls = asyncio.gather(client.call("f", 1), client.model("f").many(np.arange(3)))
    await stat_is(client, "keys.f.waiting_rows", 4)
    calls.cancel()
    await stat_is(client, "keys.f.waiting_rows", 0)
    await asyncio.gather(calls, return_exceptions=True)
    assert sizes == []


async def test_cancelling_a_call_cancels_its_async_function(server, client):
    events = []

    async def forever():
        events.append("started")
        try:
            await asyncio.Future()
        finally:
            events.append("cancelled")

    server.expose("forever", forever)
    call = asyncio.create_task(client.call("forever"))
    await until(lambda: events)
    call.cancel()
    await until(lambda: events == ["started", "cancelled"])


@dataclasses.dataclass(frozen=True)
class Caller:
    name: str

    def must_finish_an_answer(self):
        return False


def waiting(name, client, bucket, rows, arrived=0.0):
    call = CallMessage(Caller(client), name, ("", ""), 0)
    call.bucket, call.rows, call.arrived = bucket, rows, arrived
    return call


def test_clients_take_turns_whatever_they_send():
    backlog = Backlog()
    backlog.add(waiting("flood", "a", "bucket", 1000, 0.0))
    for shape in range(50):
        backlog.add(waiting("shapes", "b", shape, 1, 0.0))
    backlog.add(waiting("modest", "c", "bucket", 1, 0.0))
    batches = [backlog.take(Batching(max_batch=10), 0.0) for _ in range(3)]
    assert [batch[0][0].id for batch in batches] == ["flood", "shapes", "modest"]
    assert [(call.id, *rows) for call, *rows in batches[2]] == [("modest", 0, 1), ("flood", 10, 19)]


def test_max_wait_counts_from_the_oldest_row():
    backlog, rules = Backlog(), Batching(min_batch=5, max_wait=1.0)
    backlog.add(waiting("early", "a", "bucket", 1, 10.0))
    backlog.add(waiting("late", "b", "bucket", 1, 10.9))
    assert backlog.take(rules, 10.99) == []
    assert backlog.deadline() == 11.0
    assert len(backlog.take(rules, 11.0)) == 2
    assert backlog.deadline() == math.inf


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"min_batch": 2}, "needs max_wait"),
        ({"max_batch": 0}, "positive integer"),
        ({"min_batch": 9, "max_batch": 8, "max_wait": 1}, "over max_batch"),
        ({"max_wait": math.nan}, "zero or more"),
    ],
)
def test_bad_batching_is_refused(rules, cause):
    with pytest.raises(ValueError, match=cause):
        asyncrl.Server().bind("f", abs, **rules)


async def test_overlapping_batches_that_end_out_of_order_keep_their_rows_in_order(server, client):
    second_ended = threading.Event()

    class Overlapping(Scale):
        overlap = 2

        def run(self, method, args, kwargs):
            assert args[0][0] or second_ended.wait(20)
            if args[0][0] == 8:
                second_ended.set()
            return args[0]

    server.bind("f", Overlapping(), max_batch=4)
    assert (await client.model("f").many(np.arange(12))).tolist() == list(range(12))
