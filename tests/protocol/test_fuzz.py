"""Every field of every message is mutated, and the server goes on serving.

`pytest --long` sends a million mutated messages.
"""

import asyncio
import fcntl
import itertools
import os
import random
import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zmq
from fakes import factor
from fuzzer import Fuzzer, Trial, requests_in
from mutations import JUNK, Packed, as_bytes, found_at, near, places, replaced
from valid_messages import EXAMPLES, SHARED_BYTES
from wire_client import WireClient

import asyncrl
from asyncrl.protocol.messages import Notice, Op

HERE = Path(__file__).parent
MOST_BYTES = 400 << 20


@pytest.fixture
def address(tmp_path_factory):
    """Of a server in its own process. It must log no error, stay small, and stop when asked."""
    folder = tmp_path_factory.mktemp("fuzz")
    command = [sys.executable, HERE / "fuzzed_server.py", f"ipc://{folder}/s", folder]
    paths = os.pathsep.join([str(HERE.parent), *sys.path])
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ
            | {
                "PYTHONPATH": paths,
                "OMP_NUM_THREADS": "1",
                "PYTHONWARNINGS": "ignore::RuntimeWarning",
            },
        ) as server,
    ):
        try:
            yield server.stdout.readline().strip()
            status = Path(f"/proc/{server.pid}/status").read_text()
            server.stdin.close()
            server.wait(60)
        finally:
            server.kill()
    assert (server.returncode, (folder / "log").read_text()[:5000]) == (0, "")
    assert int(status.partition("VmHWM:")[2].split()[0]) << 10 < MOST_BYTES


@pytest.fixture
def memory():
    if not hasattr(os, "memfd_create"):
        pytest.skip("this Python has no memfd_create")
    descriptor = os.memfd_create("rows", os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, SHARED_BYTES)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    yield descriptor
    os.close(descriptor)


def mutated(example, path, value):
    return example._replace(messages=replaced(example.messages, path, value))


def each_field_in_turn(examples, dice, ids, most):
    """Each place gets `most` of the values near its own, and as many others."""
    for name, make in examples.items():
        for path in list(places(make(9).messages))[1:]:
            for choice in dice.sample(range(len(JUNK)), min(most, len(JUNK))):
                yield Trial.of(name, mutated(make(next(ids)), path, JUNK[choice]))
            count = len(near(found_at(make(9).messages, path), dice))
            for choice in dice.sample(range(count), min(most, count)):
                example = make(next(ids))
                value = near(found_at(example.messages, path), dice)[choice]
                yield Trial.of(name, mutated(example, path, value))


def combinations(examples, dice, ids):
    """Up to three mutations at once, mostly of bodies, since a bad header gets no further."""
    names = list(examples)
    paths = {name: list(places(examples[name](9).messages))[1:] for name in names}
    odds = {name: list(itertools.accumulate(map(_odds, paths[name]))) for name in names}
    # A checkpoint waits for the disk.
    sizes = [20 if name == "server.checkpoint" else odds[name][-1] for name in names]
    shares = list(itertools.accumulate(sizes))
    while True:
        (name,) = dice.choices(names, cum_weights=shares)
        example = examples[name](next(ids))
        chosen = dice.choices(paths[name], cum_weights=odds[name], k=dice.choice([1, 2, 2, 3]))
        for path in sorted(chosen, key=len, reverse=True):  # A change keeps the paths above it.
            values = JUNK if dice.random() < 0.4 else near(found_at(example.messages, path), dice)
            example = mutated(example, path, dice.choice(values))
        yield Trial.of(name, example)


def _odds(path):
    in_a_header = path[1:3] == (0, 0) or len(path) < 3
    return 1 if in_a_header else 40


async def be_honest(client, turn):
    """Its calls to "echo" share that key's thread, and maybe batches, with the mutated ones."""
    version = await client.model("honest").publish(factor(turn))
    assert await client.model("honest").stamped(2.0) == (2 * turn, version)
    numbers = [float(turn + n) for n in range(8)]
    for key in ("echo", "each"):
        assert await asyncio.gather(*map(client.model(key), numbers)) == [*zip(numbers)]
    assert await client.call("same", turn) == ((turn,), {})
    assert await client.store.increment("honest") == turn
    await client.queue("honest").put(turn)
    assert await client.queue("honest").get() == turn
    await client.replay("honest").add(np.full(2, turn))
    assert (await client.replay("honest").sample(1)).items.tolist() == [[turn, turn]]


def test_each_kind_of_message_has_an_example_that_is_served(address, memory):
    assert {*Op, *Notice} <= EXAMPLES.keys()
    for name, make in EXAMPLES.items():
        if name.partition(",")[0] in {*Op, "bundle", "start"} - {Op.LEAVE}:
            fuzzer = Fuzzer(address, memory)
            fuzzer.run([trial := Trial.of(name, make(9))])
            kinds = [request.kind for request in requests_in(trial.messages)]
            if not name.endswith("again"):
                assert +fuzzer.outcomes == {(kind, "served"): 1 for kind in kinds}, name


@pytest.mark.timeout(3600)
async def test_no_mutation_stops_the_server_or_goes_unanswered(address, memory, request):
    is_long = request.config.option.long
    dice, ids = random.Random(2), itertools.count(1000, 8)
    in_turn = list(each_field_in_turn(EXAMPLES, dice, ids, len(JUNK) if is_long else 1))
    total = 1_000_000 if is_long else len(in_turn) + 4000
    trials = itertools.islice(itertools.chain(in_turn, combinations(EXAMPLES, dice, ids)), total)
    fuzzer = Fuzzer(address, memory)

    async with asyncrl.connect(address) as client:
        for turn in itertools.count(1):
            if not (some := list(itertools.islice(trials, 960))):
                break
            await asyncio.gather(asyncio.to_thread(fuzzer.run, some), be_honest(client, turn))
        await be_honest(client, turn)
        await client.checkpoint()

    served = {kind: n for (kind, outcome), n in fuzzer.outcomes.items() if outcome == "served"}
    print(
        f"{total:,} trials, {len(in_turn):,} in turn, {fuzzer.alone:,} on a connection of their own"
    )
    print(f"{fuzzer.outcomes.total():,} requests, of which {sum(served.values()):,} were served")
    assert set(Op) - served.keys() == {Op.LEAVE}
    assert sum(served.values()) > total / 5


def test_no_subscription_or_label_of_shared_memory_stops_the_server(address, memory):
    dice = random.Random(0)
    with WireClient(address) as wire:
        news = wire.open(zmq.SUB, wire.welcome["broadcast"])
        topics = [*JUNK, *near("model/echo", dice), *near("jobs/j", dice)]
        for topic in [*map(msgpack.packb, topics), *near(Packed(["model/echo"]), dice)]:
            news.subscribe(as_bytes(topic))
            wire.share(memory, b"calls/" + as_bytes(topic))
            wire.share(memory, as_bytes(topic) + f"/{wire.session}".encode())
        news.subscribe(msgpack.packb("model/honest"))
        while news.recv_multipart()[0] != msgpack.packb("model/honest"):
            pass
        assert not wire.ask("store.get", "", ["absent"])
