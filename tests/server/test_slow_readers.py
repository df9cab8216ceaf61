"""A client that stops reading: its requests wait, others go on, and past a cap it is ended."""

import asyncio
import contextlib
import functools

import numpy as np
import pytest
from fakes import Scale, served, stat_is, until
from wire_client import WireClient, call_frame, route

import asyncrl

CREDIT = 1 << 20
LARGE = 1 << 18
FITTING = 4 * CREDIT // LARGE
"""How many large replies fill a client's budget."""
CAPPED = 3 * FITTING
"""How many fill its cap, in `three`."""
COUNT = 300


@contextlib.contextmanager
def not_reading(client):
    """Its requests leave, and what comes back lies unread until the block ends."""
    sessions = client._router.first.calls, client._router.first.bulk
    unread = []
    for session in sessions:
        session._link._dealer._receive = lambda frames, to=session: unread.append((to, frames))
    yield
    for session in sessions:
        session._link._dealer._receive = session.receive
    for session, frames in unread:
        session.receive(frames)


@pytest.fixture
async def three():
    """A server, a client that will stop reading, and one that will not."""
    async with (
        served(credit_bytes=CREDIT, message_bytes=8 * CREDIT) as (server, other),
        asyncrl.connect(server.address, timeout=3600) as slow,
    ):
        await slow.stats()
        yield server, slow, other


def unanswered(server, client):
    sessions = server._frontend.reception.clients[client].values()
    return sum(not record.over for one in sessions for record in one.records.values())


def large(number):
    return np.full(LARGE, number % 256, np.uint8)


def assert_all_came(results):
    assert [result[-1] for result in results] == [n % 256 for n in range(COUNT)]


def render(numbers):
    return np.stack([large(int(number)) for number in numbers])


async def test_model_outputs_are_not_made_for_a_client_that_does_not_read(three):
    server, slow, other = three
    server.bind("f", render, max_batch=4)
    await slow.call("f", 0)
    with not_reading(slow):
        calls = asyncio.gather(*(slow.call("f", n) for n in range(COUNT)))
        await until(lambda: server.stats()["keys"]["f"]["rows"] > FITTING)
        for _ in range(20):
            await other.call("f", 0)
        assert server.stats()["keys"]["f"]["rows"] < 22 + 2 * FITTING
    assert_all_came(await calls)


async def test_large_answers_are_finished_in_turn_and_do_not_all_grow_at_once(three):
    def watched(numbers, name):
        unfinished.append(session.unfinished_bytes)
        return render(numbers)

    server, client, _ = three
    session, unfinished = server._frontend.reception.clients[client.id]["calls"], []
    server.bind("f", watched, max_batch=2)
    calls = [client.model("f").options(name=n).many(np.full(12, n)) for n in range(30)]
    answers = await asyncio.gather(*calls)
    assert [answer[:, -1].tolist() for answer in answers] == [[n] * 12 for n in range(30)]
    assert max(unfinished) < CAPPED * LARGE


async def test_one_many_cannot_ask_for_an_answer_of_any_size():
    async with served(credit_bytes=CREDIT, message_bytes=8 * CREDIT) as (server, client):
        server.bind("f", render, max_batch=4)
        with pytest.raises(asyncrl.RequestError, match="message_bytes"):
            await client.model("f").many(np.arange(10_000))
        assert server.stats()["keys"]["f"]["rows"] < 4 * FITTING
        assert (await client.model("f").many(np.arange(32)))[:, -1].tolist() == list(range(32))


async def test_new_requests_wait_until_the_client_has_read(three):
    server, slow, other = three
    await other.store.update({str(n): large(n) for n in range(20)})
    with not_reading(slow):
        values = asyncio.gather(*(slow.store.get(str(n % 20)) for n in range(COUNT)))
        await until(lambda: unanswered(server, slow.id) == COUNT - FITTING)
        assert (await other.store.get("7"))[0] == 7
    assert [value[0] for value in await values] == [n % 20 for n in range(COUNT)]


async def test_a_wait_past_the_cap_fails_and_never_gets_a_later_value(three):
    server, slow, other = three
    with not_reading(slow):
        waits = [asyncio.create_task(slow.store.wait("k")) for _ in range(COUNT)]
        await until(lambda: unanswered(server, slow.id) == COUNT)
        await other.store.set("k", large(1))
        await other.store.set("k", "later")
        assert not server.session(slow.id).is_connected()
    outcomes = await asyncio.gather(*waits, return_exceptions=True)
    lost = [outcome for outcome in outcomes if isinstance(outcome, asyncrl.SessionLost)]
    assert [outcome[0] for outcome in outcomes[:CAPPED]] == [1] * CAPPED
    assert len(lost) == COUNT - CAPPED
    assert "unread; ask for less at once" in str(lost[0])
    assert await slow.store.get("k") == "later"


async def test_the_items_of_a_reader_that_passes_the_cap_stay_in_their_queue(three):
    server, slow, other = three
    server.add_queue("q", COUNT)
    with not_reading(slow):
        gets = [asyncio.create_task(slow.queue("q").get()) for _ in range(CAPPED + 1)]
        await stat_is(other, "queues.q.waiting_gets", len(gets))
        for number in range(len(gets)):
            await other.queue("q").put(large(number))
        items = await other.queue("q").get_many(len(gets))
    assert [item[0] for item in items] == list(range(len(gets)))
    assert isinstance(
        (await asyncio.gather(*gets, return_exceptions=True))[-1], asyncrl.SessionLost
    )


async def test_weights_may_be_larger_than_the_cap():
    async with served(credit_bytes=CREDIT, message_bytes=CREDIT) as (server, client):
        for key in "abc":
            server.bind(key, Scale(3, CREDIT))
        found = await asyncio.gather(*(client.model(key).weights() for key in "abc"))
    assert [weights["factor"][-1] for weights, _ in found] == [3, 3, 3]


async def test_requests_for_weights_that_overlap_share_one_copy(server, client):
    class Counting(Scale):
        def weights(self):
            reads.append(1)
            return super().weights()

    reads = []
    server.bind("f", Counting(3, 1 << 14))
    await client.call("f", 1.0)
    reads.clear()
    found = await asyncio.gather(*(client.model("f").weights() for _ in range(4)))
    assert all((weights["factor"] == 3).all() for weights, _ in found)
    assert len(reads) == 1


@pytest.mark.parametrize("flood", ["repeated ids", "requests that it acks unanswered"])
async def test_a_flood_from_a_client_that_does_not_read_is_not_kept(three, flood):
    server, _, other = three
    server.bind("f", lambda rows: np.zeros((len(rows), 5 * CREDIT), np.uint8))
    call = functools.partial(call_frame, slot=1, definition=route("f", ["array", "|u1", []]))

    def send(wire):
        for number in range(2, COUNT):
            if flood == "repeated ids":
                wire.send("store.get", 1000, "", ["big"])
            else:
                wire._arrived = [number - 1] if number > 2 else []
                wire.send("store.update", number, "", {"k": bytes(LARGE)})
            wire.send("ping", 0, "", None)
            wire.receive("pong")

    await other.store.set("big", bytes(LARGE))
    with await asyncio.to_thread(WireClient, server.address) as wire:
        wire.send("store.get", 1000, "", ["big"])
        wire.socket.send(call(1, count=1, rows=b"\0"))
        await stat_is(other, "keys.f.rows", 1)
        await asyncio.to_thread(send, wire)
        (session,) = server._frontend.reception.clients[wire.session].values()
        assert len(session._postponed) + len(session.peer.stream._outgoing) < 10
