"""The protocol as a client in another language would speak it, well and badly."""

import asyncio
import collections
import contextlib
import random
import struct
import tracemalloc
from unittest import mock

import msgpack
import numpy as np
import pytest
import zmq
from fakes import Scale, factor, until
from wire_client import ARRAY, TUPLE, WHOLE, WireClient, array, call_frame, route

import asyncrl
from asyncrl.protocol.messages import Op


def call_the_model(wire):
    number = ["array", "<f8", []]
    for definition in (route("f", number), b""):
        parts = wire.call(7, definition, 2, struct.pack("<2d", 1, 2))
        assert parts == [(2, 1, [True, number], struct.pack("<2d", 3, 6))]
    with pytest.raises(RuntimeError, match="slot 8 has no definition"):
        wire.call(8, b"", 1, bytes(8))
    with pytest.raises(RuntimeError, match="9 bytes are not 1 rows of 8"):
        wire.call(7, b"", 1, bytes(9))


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
            call_the_model(wire)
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


def bind_echoes(server):
    server.bind("echo", lambda *args, **_: args)
    server.bind("each", lambda rows, **_: rows, collate=list, split=lambda rows, _: rows)


TEXT = ["array", "|u1", [2]], ["text", [2]]
TEXT_ROW = msgpack.packb([b"ab", ["one", b"two"]])
RAGGED = ["array", "|u1"], ["scalar", "<i2"], ["plain"], ["nest"]
RAGGED_ROW = msgpack.packb([[1, 3], b"abc", b"de", 1.5, msgpack.packb([1, 2])])


async def test_text_and_ragged_rows_and_failed_parts_are_as_the_page_says(server):
    def talk():
        with WireClient(server.address) as wire:
            parts = wire.call(1, route("echo", *TEXT), 2, TEXT_ROW * 2)
            assert parts == [(2, 0, [True, ["tuple", list(TEXT)]], TEXT_ROW * 2)]
            parts = wire.call(1, route("each", *RAGGED, stacks=False), 2, RAGGED_ROW * 2)
            assert parts == [(2, 0, [False, ["tuple", list(RAGGED)]], RAGGED_ROW * 2)]
            good, bad = wire.call(0, route("check", ["array", "|u1", []]), 2, b"\1\0")
            assert (good[3], bad[2], msgpack.unpackb(bad[3])[1]) == (b"\1", None, "RemoteError")
            (whole,) = wire.call(0, b"", 2, b"\1\0", flags=WHOLE)
            assert whole[2] is None

    bind_echoes(server)
    server.bind("check", lambda x: x if x.all() else 1 / 0)
    await asyncio.to_thread(talk)


async def test_a_queue_holds_room_as_the_page_says(server):
    def talk():
        with WireClient(server.address) as wire:

            def held():
                return wire.ask("server.stats", "", None)["queues"]["q"]["held"]

            wire.ask("queue.resize", "q", 1)
            wire.ask("queue.reserve", "q", None)
            wire.ask("queue.fill", "q", [TUPLE, wire.last_id, "item"])
            assert wire.ask("queue.take", "q", 1) == ["item"]
            wire.ask("session.confirm", "", taken := wire.last_id)
            assert held() == 1
            wire.ask("session.cancel", "", taken)
            assert held() == 0

    server.add_queue("q")
    await asyncio.to_thread(talk)


@pytest.mark.parametrize("protocol", [1, 2, 4])
async def test_a_client_of_another_protocol_is_refused_by_name(server, protocol):
    with (
        mock.patch("asyncrl.protocol.client_session.PROTOCOL_VERSION", protocol),
        pytest.raises(
            asyncrl.Disconnected, match=f"protocol 3, and the client protocol {protocol}"
        ),
    ):
        async with asyncrl.connect(server.address):
            pass
    assert server.stats()["clients"] == 0


async def test_a_model_call_that_is_sent_as_a_request_is_refused(server):
    def talk():
        with WireClient(server.address) as wire:
            wire.ask("model.infer", "f", None)

    server.bind("f", Scale(1))
    with pytest.raises(RuntimeError, match=r"unknown request \W+model\.infer"):
        await asyncio.to_thread(talk)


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
                    if dice.random() < 0.15:
                        definition = route("f", ["array", "<f8", dice.choice([[], [0], [2**23]])])
                        count = dice.choice([1, 2**23])
                        wire.socket.send(call_frame(number, 1, definition, count, b""))
                    else:
                        wire.send(dice.choice(asked), number, "f", junk(dice))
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


def mutate_bytes(dice, data):
    at = dice.randrange(len(data) or 1)
    byte = bytes([dice.choice([0, 1, 0x7F, 0x90, 0xC0, 0xDD, 0xFF, dice.randrange(256)])])
    head, tail = data[:at], data[at + 1 :]
    return dice.choice([head + byte + tail] * 4 + [head, head + tail, head + byte + data[at:]])


def mutate(dice, value):
    """Change one place in it. A binary that holds msgpack may be changed from within."""
    if type(value) is bytes and dice.random() < 0.9:
        with contextlib.suppress(ValueError, TypeError):
            if dice.random() < 0.8:
                return msgpack.packb(mutate(dice, msgpack.unpackb(value, strict_map_key=False)))
        return mutate_bytes(dice, value)
    if type(value) in (list, dict) and value and dice.random() < 0.85:
        place = dice.choice(list(value) if type(value) is dict else range(len(value)))
        value = value.copy()
        value[place] = mutate(dice, value[place])
        return value
    near = [2**64 - 1, -(2**63), 2.0, "<U0", "|O", "<M8[0s]", "text", "nest", "dict", [2**62] * 3]
    return dice.choice([junk(dice, 1), dice.choice(near)])


def mutated_message(dice, number):
    def request(kind, name, body):
        return [msgpack.packb([kind, number, name, [number - 1]]), msgpack.packb(body)]

    if dice.random() < 0.7:
        options = dice.choice([b"", msgpack.packb({"a": 1})])
        nest = [
            "dict",
            [["array", "<f4", [2]], None, ["list", [["array", "|b1", []]]]],
            ["a", 1, 2],
        ]
        definition, row = dice.choice(
            [
                (route("f", ["array", "<f8", []]), bytes(8)),
                (route("echo", nest, options=options), bytes(9)),
                (route("echo", *TEXT), TEXT_ROW),
                (route("each", *RAGGED, stacks=False, options=options), RAGGED_ROW),
            ]
        )
        count, place = dice.choice([0, 1, 1, 3]), dice.randrange(3)
        definition = mutate(dice, definition) if place == 0 else definition
        rows = mutate(dice, row) if place == 1 else row
        if type(definition) is type(rows) is bytes:
            flags = dice.choice([0, 0, 1, 2, 4])
            frame = call_frame(number, 1, definition, count, rows * count, flags, acks=[number - 1])
            return [mutate_bytes(dice, frame[:48]) + frame[48:] if place == 2 else frame]
    small = request("store.increment", "", [TUPLE, "n", 1])
    call = [call_frame(number, 1, route("f", ["array", "<f8", []]), 2, bytes(16))]
    others = [
        small,
        request("model.withdraw", "f", [TUPLE, number - 1, [0]]),
        request("model.pin", "f", 0),
        request("session.cancel", "", number - 1),
        request("store.wait", "", [TUPLE, "n", {"at_least": 3}]),
        request("store.wait", "", [TUPLE, "m", {"equals": array("<f8", [], bytes(8))}]),
        request("store.update", "", {"m": array("<f8", [], bytes(8))}),
        request("queue.reserve", "q", None),
        request("queue.fill", "q", [TUPLE, number - 1, "item"]),
        request("queue.take", "q", 1),
        request("queue.resize", "q", 4),
        [msgpack.packb(["bundle", 0, "", []]), msgpack.packb([small, call])],
        [msgpack.packb(["start", 0, "", []]), msgpack.packb([len(frame) for frame in small])],
        [msgpack.packb(["piece", 0, "", []]), *small],
    ]
    frames = dice.choice(others)
    place = dice.choice([0, -1, -1, -1, -1, -1])
    changed = mutate(dice, frames[place])
    frames[place] = changed if type(changed) is bytes else msgpack.packb(changed)
    return frames


async def test_no_mutation_of_a_valid_message_stops_the_server_or_wedges_a_key(
    server, client, request
):
    raised, replies = [], collections.Counter()
    asyncio.get_running_loop().set_exception_handler(lambda _, context: raised.append(context))
    server.bind("f", Scale(2))
    server.add_queue("q")
    bind_echoes(server)

    def fuzz():
        dice = random.Random(2)
        for _ in range(3000 if request.config.option.long else 300):
            with WireClient(server.address) as wire:
                for number in range(1, 16):
                    wire.socket.send_multipart(mutated_message(dice, number))
                    wire.send("ping", 0, "", None)
                    kinds = "pong", "closing", "stranger", "result", "answer", "failure"
                    while (kind := wire.receive(*kinds)[0]) in kinds[3:]:
                        replies[kind] += 1
                    if kind != "pong":
                        break

    await asyncio.to_thread(fuzz)
    assert await client.call("f", 1.0) == 2
    assert await client.call("echo", 1) == await client.call("each", 1) == (1,)
    assert raised == []
    assert min(replies["failure"], replies["answer"]) > 50


async def test_a_client_that_floods_and_never_reads_is_held_to_its_credit():
    limits, made = asyncrl.Limits(credit_bytes=1 << 20), []
    async with (
        asyncrl.Server("tcp://127.0.0.1:0", limits=limits) as server,
        asyncrl.connect(server.address) as client,
    ):
        server.bind("f", Scale(2))
        server.expose("stuck", lambda _: made.append(1) or asyncio.Event().wait())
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
        await until(lambda: len(made) > 50)
    assert len(made) < 110
