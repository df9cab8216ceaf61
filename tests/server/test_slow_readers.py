"""A client that stops reading: little is made for it, others go on, and it loses nothing."""

import asyncio
import contextlib
import functools

import numpy as np
import pytest
from fakes import Scale, running, served, stat_is, until
from wire_client import WireClient, call_frame, route

import asyncrl

CREDIT = 1 << 20
LARGE = 1 << 18
FITTING = 4 * CREDIT // LARGE
"""How many large replies fill a client's budget."""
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
        served(credit_bytes=CREDIT) as (server, other),
        asyncrl.connect(server.address, timeout=3600) as slow,
    ):
        await slow.stats()
        yield server, slow, other


def unanswered(server, client):
    sessions = server._services.frontend.reception.clients[client].values()
    return sum(not record.over for one in sessions for record in one.records.values())


def large(number):
    return np.full(LARGE, number % 256, np.uint8)


def assert_all_came(results):
    assert [result[-1] for result in results] == [n % 256 for n in range(COUNT)]


def render(numbers):
    return np.stack([large(int(number)) for number in numbers])


@pytest.mark.parametrize("max_batch", [4, 1024])
async def test_model_outputs_are_not_made_for_a_client_that_does_not_read(three, max_batch):
    server, slow, other = three
    server.bind("f", render, max_batch=max_batch)
    await slow.call("f", 0)
    with not_reading(slow):
        calls = asyncio.gather(*(slow.call("f", n) for n in range(COUNT)))
        await until(lambda: server.stats()["keys"]["f"]["rows"] > FITTING)
        for _ in range(20):
            await other.call("f", 0)
        assert server.stats()["keys"]["f"]["rows"] < 22 + 2 * FITTING
    assert_all_came(await calls)


async def test_many_unfinished_answers_do_not_grow_side_by_side(three):
    server, slow, other = three
    server.bind("f", lambda numbers, name: render(numbers), max_batch=2)
    model = slow.model("f")
    await model.options(name=0)(0)
    with not_reading(slow):
        calls = asyncio.gather(*(model.options(name=n).many(np.full(12, n)) for n in range(30)))
        await until(lambda: server.stats()["keys"]["f"]["rows"] > FITTING)
        await stat_is(other, "keys.f.waiting_rows", 0)
        assert server.stats()["keys"]["f"]["rows"] < 4 * FITTING
    assert [rows[-1, -1] for rows in await calls] == list(range(30))


async def test_one_many_cannot_ask_for_an_answer_of_any_size():
    async with served(credit_bytes=CREDIT, message_bytes=8 * CREDIT) as (server, client):
        server.bind("f", render, max_batch=4)
        with pytest.raises(asyncrl.RequestError, match="message_bytes"):
            await client.model("f").many(np.arange(10_000))
        assert server.stats()["keys"]["f"]["rows"] < 4 * FITTING
        assert (await client.model("f").many(np.arange(32)))[:, -1].tolist() == list(range(32))


async def test_tasks_are_not_leased_for_a_client_that_does_not_read(three):
    async def handler(number):
        handled.append(number)
        return large(number)

    _, slow, other = three
    handled = []
    with not_reading(slow):
        results = asyncio.create_task(slow.jobs("j").map(range(COUNT)))
        await until(lambda: three[0].stats()["jobs"].get("j", {}).get("waiting") == COUNT)
        work = asyncio.create_task(other.jobs("j").work(handler, concurrency=2))
        await other.jobs("j").map([0])
        assert len(handled) < 2 * FITTING
    async with running(asyncio.wait_for(work, None)):
        assert_all_came(await results)


@pytest.mark.parametrize("kind", ["plain", "async", "async that yields"])
async def test_a_function_is_not_run_for_a_client_that_does_not_read(three, kind):
    def plain(number):
        made.append(number)
        return large(number)

    async def awaiting(number):
        if kind == "async that yields":
            await asyncio.sleep(0)
        return plain(number)

    server, slow, other = three
    made = []
    server.expose("f", plain if kind == "plain" else awaiting)
    await slow.call("f", 0)
    with not_reading(slow):
        calls = asyncio.gather(*(slow.call("f", n) for n in range(COUNT)))
        await until(lambda: len(made) > FITTING)
        for _ in range(20):
            await other.call("f", 0)
        assert len(made) < 20 + COUNT // 2
    assert_all_came(await calls)


async def test_calls_that_wait_for_each_other_all_start_whatever_they_return(three):
    async def meet(number):
        if number >= 0:
            await barrier.wait()
        return large(number)

    server, client, _ = three
    barrier = asyncio.Barrier(COUNT)
    server.expose("meet", meet)
    await client.call("meet", -1)
    assert_all_came(await asyncio.gather(*(client.call("meet", n) for n in range(COUNT))))


async def test_results_far_beyond_the_budget_fail_by_name():
    async def meet():
        await barrier.wait()
        return large(0)

    barrier = asyncio.Barrier(60)
    async with served(credit_bytes=CREDIT, message_bytes=CREDIT) as (server, client):
        server.expose("meet", meet)
        calls = (client.call("meet") for _ in range(60))
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    errors = [str(one) for one in outcomes if isinstance(one, asyncrl.RequestError)]
    assert 60 - 2 * FITTING - 2 <= len(errors) < 60 - FITTING
    assert all("message_bytes" in error for error in errors)


async def test_one_write_is_not_copied_for_each_wait_of_a_client_that_does_not_read(three):
    server, slow, other = three
    with not_reading(slow):
        waits = asyncio.gather(*(slow.store.wait("k") for _ in range(COUNT)))
        await until(lambda: unanswered(server, slow.id) == COUNT)
        await other.store.set("k", bytes(LARGE))
        await other.store.delete("k")
        assert unanswered(server, slow.id) > COUNT - 2 * FITTING
    assert await waits == [bytes(LARGE)] * COUNT


async def test_samples_that_waited_are_not_all_drawn_for_a_client_that_does_not_read(three):
    server, slow, other = three
    server.add_replay("r", asyncrl.Replay(10))
    count = 200  # Credit lets no more than 256 out.
    with not_reading(slow):
        samples = asyncio.gather(*(slow.replay("r").sample(1) for _ in range(count)))
        await until(lambda: unanswered(server, slow.id) == count)
        await other.replay("r").add(large(7))
        for _ in range(count // 10):  # They wait their turn behind any that may be drawn.
            await other.replay("r").sample(1)
        assert unanswered(server, slow.id) > count // 2
    assert [sample.items[0, -1] for sample in await samples] == [7] * count


async def test_values_that_the_store_has_dropped_are_kept_only_within_a_budget(three):
    server, slow, other = three
    with not_reading(slow):
        waits = [asyncio.create_task(slow.store.wait(str(n))) for n in range(60)]
        await until(lambda: unanswered(server, slow.id) == 60)
        for n in range(60):
            await other.store.set(str(n), large(n))
            await other.store.delete(str(n))
        await other.store.set("59", "later")
    *earlier, deleted, last = await asyncio.gather(*waits, return_exceptions=True)
    assert [value[0] for value in earlier[: FITTING + 9]] == list(range(FITTING + 9))
    assert "'58' was set, and deleted again" in str(deleted)
    assert last == "later"


async def test_a_reader_that_is_behind_leaves_a_queue_to_the_others(three):
    server, slow, other = three
    server.add_queue("q", 2 * FITTING)
    queue = other.queue("q")
    with not_reading(slow):
        gets = asyncio.gather(*(slow.queue("q").get() for _ in range(40)))
        await stat_is(other, "queues.q.waiting_gets", 40)
        for number in range(FITTING + 2):
            await queue.put(large(number))
        assert (await asyncio.wait_for(queue.get_many(2), 20))[-1][0] == FITTING + 1
    for _ in range(40 - FITTING):
        await queue.put(large(99))
    assert [item[0] for item in await gets] == [*range(FITTING), *[99] * (40 - FITTING)]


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
        (session,) = server._services.frontend.reception.clients[wire.session].values()
        assert len(session._postponed) + len(session.peer.stream._outgoing) < 10
