"""The protocol as a client in another language would speak it, well and badly."""

import asyncio
import contextlib
import random
import struct
import time
import tracemalloc

import msgpack
import numpy as np
import pytest
import zmq
from fakes import Scale, factor
from wire_client import ARRAY, TUPLE, WireClient, array

import asyncrl
from asyncrl.nests.codec import decode
from asyncrl.protocol.messages import Op
from asyncrl.protocol.stream import PIECE_BYTES
from asyncrl.transport import listen
from asyncrl.transport.addresses import parse_address


def infer(size, data, shape=None):
    rows = [TUPLE, [TUPLE, array("<f8", shape or [size], data)], {}]
    return [TUPLE, "forward", b"", None, 0, False, False, "stacked", size, rows]


@pytest.mark.parametrize("secret", [None, "open sesame"])
async def test_a_client_written_from_the_protocol_page_works(secret):
    def talk(address):
        with WireClient(address, secret) as wire:
            assert wire.welcome["catalog"]["f"]["max_batch"] == 256
            news = wire.open(zmq.SUB, wire.welcome["broadcast"])
            news.subscribe(msgpack.packb("model/f"))
            assert msgpack.unpackb(news.recv_multipart()[1]) == [wire.welcome["epoch"], 0]
            weights = {"factor": array("<f8", [1], struct.pack("<d", 3))}
            assert wire.ask("model.publish", "f", weights) == 1
            assert msgpack.unpackb(news.recv_multipart()[1])[1] == 1
            answer = array("<f8", [2], struct.pack("<2d", 3, 6))
            parts = wire.ask("model.infer", "f", infer(2, struct.pack("<2d", 1, 2)))
            assert parts == [[TUPLE, 2, 1, "stacked", answer]]
            wire.ask("model.infer", "f", infer(1, None, [1, 4000]), struct.pack("<d", 1) * 4000)
            assert wire.arrays == [struct.pack("<d", 3) * 4000]
            wire.ask("queue.put", "q", "item")
            assert wire.ask("queue.get", "q", 1) == ["item"]
            wire.ask("session.cancel", "", wire.last_id)
            assert wire.ask("queue.get", "q", 1) == ["item"]
            wire.ask("session.confirm", "", wire.last_id)
            with pytest.raises(RuntimeError, match=r"RequestError.*no model 'g'"):
                wire.ask("model.versions", "g", None)
            assert wire.ask("store.increment", "", [TUPLE, "n", 5]) == 5
        with WireClient(address, secret, wire.session, 2, [wire.last_id]) as again:
            assert again.welcome["resumed"]
            again.send("store.increment", wire.last_id, "", [TUPLE, "n", 5])
            assert again.receive("result")[2] == 5

    async with asyncrl.Server("tcp://127.0.0.1:0", secret=secret) as server:
        server.bind("f", Scale(1))
        server.add_queue("q")
        await asyncio.to_thread(talk, server.address)


def junk(dice, depth=3):
    leaves = [
        None,
        True,
        -1,
        0,
        1,
        3,
        2**40,
        1e300,
        float("nan"),
        "f",
        "item",
        "stacked",
        b"",
        TUPLE,
    ]
    leaves += [
        array("<f8", [2**40, 0], b""),
        array("<f8", [2], bytes(16)),
        [ARRAY, "|O8", [1], bytes(8)],
    ]
    if not depth or dice.random() < 0.4:
        return dice.choice(leaves)
    items = [junk(dice, depth - 1) for _ in range(dice.choice([0, 1, 2, 3, 4, 9]))]
    return dice.choice([items, [TUPLE, *items], dict(zip("abcdefghi", items, strict=False))])


async def test_no_input_crashes_the_server_or_makes_it_allocate_much(server, client):
    server.bind("f", Scale(2))
    server.add_queue("f")
    server.add_replay("f", asyncrl.Replay(10))
    await client.replay("f").add(1.0)
    asked = [op.value for op in Op if op != Op.LEAVE]

    def fuzz():
        dice = random.Random(0)
        for _ in range(60):
            with WireClient(server.address) as wire:
                for number in range(1, 50):
                    body = junk(dice)
                    if (kind := dice.choice([*asked, *["model.infer"] * 5])) == "model.infer":
                        body = infer(dice.choice([1, 2**23]), b"", [2**23, 0])
                        body[dice.randrange(len(body))] = junk(dice)
                    wire.send(kind, number, "f", body)
                wire.send("ping", 0, "", None)
                wire.receive("pong")
                kind = dice.choice(["start", "piece", "bundle", "hello", dice.randbytes(5)])
                wire.send(kind, 0, "", junk(dice), dice.randbytes(dice.randrange(30)))
                wire.socket.send(dice.randbytes(dice.randrange(30)))

    tracemalloc.start()
    try:
        await asyncio.to_thread(fuzz)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()
    await client.model("f").publish(factor(7))
    assert await client.call("f", 1.0) == 7


def test_lists_that_only_claim_to_be_long_are_not_allocated():
    claim = (b"\xdd" + struct.pack(">I", 900_000)) * 100 + bytes(1_000_000)
    tracemalloc.start()
    with contextlib.ExitStack() as stack, pytest.raises(asyncrl.RequestError, match="malformed"):
        stack.callback(tracemalloc.stop)
        try:
            decode([claim])
        finally:
            assert tracemalloc.get_traced_memory()[1] < 4 * len(claim)


async def test_a_client_that_floods_and_never_reads_is_held_to_its_credit():
    limits, made = asyncrl.Limits(credit_bytes=1 << 20), []
    async with (
        asyncrl.Server("tcp://127.0.0.1:0", limits=limits) as server,
        asyncrl.connect(server.address) as client,
    ):
        server.bind("f", Scale(2))
        server.expose("stuck", lambda _: made.append(1) or asyncio.sleep(999))
        await client.store.set("big", bytes(1 << 20))

        def flood():
            with WireClient(server.address) as wire:
                for number in range(1, 3000):
                    wire.send("function.call", number, "stuck", [TUPLE, [TUPLE, bytes(10_000)], {}])
                for number in range(3000, 6000):
                    wire.send("store.get", number, "", ["big"])
                wire.send("ping", 0, "", None)
                wire.receive("pong")

        tracemalloc.start()
        try:
            flooding = asyncio.create_task(asyncio.to_thread(flood))
            while not flooding.done():
                assert await client.call("f", np.float64(1)) == 2
            await flooding
            assert tracemalloc.get_traced_memory()[1] < 30 << 20
        finally:
            tracemalloc.stop()
    assert 50 < len(made) < 110


async def test_the_pieces_of_a_large_message_leave_the_loop_a_turn_between_them(tmp_path):
    turn, seen = 0, []
    address = parse_address(f"ipc://{tmp_path}/s")
    listener = listen(address, None, None, lambda *_: seen.append(turn), print)
    with zmq.Context.instance().socket(zmq.DEALER) as sender:
        sender.connect(str(address))
        for _ in range(4):
            sender.send(bytes(PIECE_BYTES))
        time.sleep(0.3)  # The loop is busy, and they pile up.
        while len(seen) < 4:
            turn += 1
            await asyncio.sleep(0)
    await listener.close()
    assert max(map(seen.count, seen)) <= 2
