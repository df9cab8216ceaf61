"""The records of requests and of the handshake: how they travel, and what a bad one is told."""

import asyncio

import numpy as np
import pytest
from wire_client import TUPLE, WireClient

import asyncrl
from asyncrl.protocol.bodies import JobsSubmit, QueueFill, read
from asyncrl.protocol.handshake import Hello, read_hello

MALFORMED = [
    ("server.checkpoint", [TUPLE, 3, None]),
    ("function.call", [TUPLE, [TUPLE], {1: 2}]),
    ("model.withdraw", [TUPLE, 1]),
    ("model.weights", "newest"),
    ("model.pin", [1]),
    ("queue.fill", [TUPLE, 1, "item", "one too many"]),
    ("store.get", None),
    ("store.update", [1]),
    ("store.increment", "n"),
    ("store.wait", [TUPLE, "n", 3]),
    ("replay.add", [TUPLE, "heap", 1, None]),
    ("replay.sample", [TUPLE, 1]),
    ("replay.prioritize", None),
    ("jobs.submit", {}),
    ("jobs.finish", [TUPLE, "lease", 1, None]),
    ("jobs.watch", None),
    ("session.cancel", "all"),
]


async def test_a_malformed_body_is_refused_by_the_name_of_its_request(server):
    def talk():
        with WireClient(server.address) as wire:
            for op, body in MALFORMED:
                name = "function" if op == "function.call" else "name"
                with pytest.raises(RuntimeError, match=f"RequestError.*request {op} is malformed"):
                    wire.ask(op, name, body)

    server.bind("name", lambda x: x)
    server.expose("function", print)
    server.add_queue("name")
    server.add_replay("name", asyncrl.Replay(4))
    await asyncio.to_thread(talk)


def test_a_record_travels_as_a_tuple_and_leaves_the_nest_in_it_untouched():
    task = {"board": np.zeros(3), "moves": (1, [2])}
    sent = JobsSubmit(task, 3, None).as_nest()
    assert type(sent) is tuple
    assert sent[0] is task
    assert read(JobsSubmit, sent, "it").task is task
    assert read(QueueFill, (7, task), "it").item is task


def test_a_hello_may_have_unknown_fields():
    fields = {"protocol": 3, "channel": "bulk", "waiting": [5], "attempt": 2}
    hello = read_hello(fields | {"colour": "red"})
    assert hello == Hello(protocol=3, channel="bulk", attempt=2, waiting=[5])
    assert hello.as_nest() == fields


def test_the_hello_of_another_protocol_is_told_so_whatever_its_fields():
    with pytest.raises(asyncrl.RequestError, match="and the client protocol 1"):
        read_hello({"protocol": 1})
    with pytest.raises(asyncrl.RequestError, match=r"the hello is malformed.*channel"):
        read_hello({"protocol": 3, "attempt": 1, "waiting": [], "channel": "fourth"})


async def test_numpy_values_that_a_server_is_given_pass_the_handshake_and_the_manifest(tmp_path):
    server = asyncrl.Server(session_timeout=np.float32(20), directory=tmp_path)
    server.bind(np.str_("double"), lambda x: 2 * x)
    async with server, asyncrl.connect(server) as client:
        assert await client.call("double", 2) == 4
        path = await client.checkpoint({"n": 1}, np.str_("first"))
    assert asyncrl.load_checkpoint(path).name == "first"
