"""Take a server to each of its limits, and weigh it there. Needs Linux, and 6 GB of memory.

Each row has a server process of its own. Its growth is its peak resident memory, less what it had
once its clients were connected. `--only` picks the rows whose names hold that text.
"""

import asyncio
import contextlib
import functools
import itertools
import os
import signal
import time
from pathlib import Path

import numpy as np
import uvloop
from measuring import arguments, in_another_process, print_table

import asyncrl

MIB = 1 << 20
DEFAULT = asyncrl.Limits()
HEADER_ROOM = 1000  # for what a request has besides its array
FRAME = 1 << 18
FRAMES = 4000
ATARI = 4, 84, 84


# The server


class Weights:
    """A model that is nothing but its weights."""

    def __init__(self, size):
        self.array = np.ones(size, np.uint8)

    def run(self, method, args, kwargs):
        return args[0]

    def weights(self):
        return {"array": self.array}

    def load(self, weights):
        self.array[:] = weights["array"]

    def clone(self):
        return Weights(len(self.array))


def status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return status_bytes("VmRSS")


def render(numbers):
    time.sleep(0.02)
    return np.ones((len(numbers), FRAME), np.uint8)


def render_one():
    return render([0])


async def serve(pipe, limits, weights_bytes):
    server = asyncrl.Server("tcp://127.0.0.1:0", limits=limits)
    server.expose("reset_peak", reset_peak)
    server.expose("peak", functools.partial(status_bytes, "VmHWM"))
    server.expose("files", lambda: len(os.listdir("/proc/self/fd")))
    server.expose("render_one", render_one)
    server.bind("render", render, max_batch=64)
    server.bind("zeros", lambda rows: np.zeros(len(rows), np.uint8))
    server.bind("any", lambda calls: np.zeros(len(calls)), collate=lambda calls: [calls])
    server.bind("weights", Weights(weights_bytes))
    server.add_queue("queue", 1)
    server.add_replay("replay", asyncrl.Replay(1000))
    async with server:
        pipe.send(server.address)
        await server.serve_forever()


class Trial:
    def __init__(self, client, address, limits):
        self.client = client
        self.address = address
        self.limits = limits

    async def start(self):
        self._before = await self.client.call("reset_peak")

    async def growth(self):
        return await self.client.call("peak") - self._before

    async def settle(self):
        """Wait until the server has stopped growing."""
        growth = -MIB
        while (latest := await self.growth()) >= growth + MIB:
            growth = latest
            await asyncio.sleep(2)


@contextlib.asynccontextmanager
async def trial_of(model_bytes=1, **changes):
    limits = asyncrl.Limits(**changes)
    with in_another_process(serve, limits, model_bytes) as address:
        async with asyncrl.connect(address, timeout=120) as client:
            trial = Trial(client, address, limits)
            await trial.start()
            yield trial


async def refused(request, limit):
    try:
        await asyncio.wait_for(request, 300)
    except asyncrl.RequestError as error:
        assert limit in str(error), error
    else:
        raise AssertionError(f"a request over {limit} was accepted")


# Each of these goes just under a limit, and then just over it.


async def large_value(trial):
    size = trial.limits.message_bytes
    await trial.client.store.set("a", np.zeros(size - HEADER_ROOM, np.uint8))
    await refused(trial.client.store.set("a", np.zeros(size + 1, np.uint8)), "message_bytes")


async def large_call(trial):
    model = trial.client.model("zeros")
    rows = trial.limits.message_bytes // 1024
    await model.many(np.zeros((rows, 1024), np.uint8))
    await refused(model.many(np.zeros((rows + 1, 1024), np.uint8)), "message_bytes")


async def small_objects(trial):
    count = trial.limits.objects // 6  # An array of one axis counts as six values.
    put = trial.client.queue("queue").put
    await put([np.zeros(4, np.float32)] * count)
    await refused(put([np.zeros(4, np.float32)] * (count + 1)), "objects")


async def large_answer(trial):
    model = trial.client.model("render")
    rows = trial.limits.message_bytes // FRAME
    await model.many(np.zeros(rows))
    await trial.client.model("zeros")(0)  # It acknowledges the answer.
    await refused(model.many(np.zeros(rows + 65)), "message_bytes")


async def large_sample(trial):
    replay = trial.client.replay("replay")
    await replay.add_many(np.ones((1000, *ATARI), np.uint8))
    await trial.start()
    count = trial.limits.message_bytes // int(np.prod(ATARI))
    await replay.sample(count * 98 // 100, min_size=1)
    await refused(replay.sample(count + 1, min_size=1), "message_bytes")


async def large_weights(trial):
    size = trial.limits.weights_bytes
    publish = trial.client.model("weights").publish
    await publish({"array": np.zeros(size - HEADER_ROOM, np.uint8)})
    await refused(publish({"array": np.zeros(size + 1, np.uint8)}), "weights_bytes")


async def many_rows(trial):
    model = trial.client.model("zeros")
    await model.many(np.zeros(trial.limits.rows, np.uint8))
    await refused(model.many(np.zeros(trial.limits.rows + 1, np.uint8)), "limit rows")


async def empty_rows(trial):
    model = trial.client.model("zeros")
    await model.many(np.zeros((4096, 0)))
    await refused(model.many(np.zeros((4097, 0))), "hold nothing")


def nested(depth):
    return functools.reduce(lambda inner, _: (inner,), range(depth), 0.0)


async def deep_nests(trial):
    depth = trial.limits.nest_depth
    client = trial.client
    await client.call("any", nested(depth))
    await refused(client.call("any", nested(depth + 1)), "nest_depth")
    await client.store.set("a", nested(depth))
    await refused(client.queue("queue").put(nested(depth + 5)), "nest_depth")


async def fill_store(value, keys_at_once, trial):
    async def fill():
        for start in itertools.count(0, keys_at_once):
            keys = range(start, start + keys_at_once)
            await trial.client.store.update({f"key/{number}": value for number in keys})

    await refused(fill(), "store_bytes")
    assert (await trial.client.stats())["store"]["bytes"] > 0.98 * trial.limits.store_bytes


async def many_pins(trial):
    model = trial.client.model("weights")
    async with contextlib.AsyncExitStack() as pins:
        for _ in range(trial.limits.pinned_versions):
            await pins.enter_async_context(model.pinned())
            await model.publish({"array": np.zeros(16 * MIB, np.uint8)})
        await refused(pins.enter_async_context(model.pinned()), "pinned_versions")


async def waiting_puts(item, count, trial):
    """More than credit allows. The rest must wait in the client."""
    puts = asyncio.gather(*(trial.client.queue("queue").put(item) for _ in range(count)))
    await trial.settle()
    assert (await trial.client.stats())["queues"]["queue"]["waiting_puts"] < count - 1
    puts.cancel()
    await asyncio.gather(puts, return_exceptions=True)


# A client that asks for 1,000 MiB or more, and is frozen before it reads any


async def ask_and_freeze(pipe, address, kind):
    async with asyncrl.connect(address) as client:
        await client.call("zeros", 0)
        await client.stats()
        asks = {
            "model outputs": lambda: client.call("render", 0),
            "results of a function": lambda: client.call("render_one"),
            "results of tasks": lambda: client.jobs("jobs").map([0]),
            "store values": lambda: client.store.get("frame"),
            "store waits": lambda: client.store.wait("later"),
            "samples": lambda: client.replay("replay").sample(1),
            "weights": lambda: client.model("weights").weights(),
        }
        asking = asyncio.gather(*(asks[kind]() for _ in range(FRAMES)))
        for _ in range(5):  # The requests leave.
            await asyncio.sleep(0)
        time.sleep(0.1)
        pipe.send(None)
        os.kill(os.getpid(), signal.SIGSTOP)
        await asking


async def unread(kind, trial):
    async def handler(_):
        return frame

    client = trial.client
    frame = np.ones(FRAME, np.uint8)
    await client.store.set("frame", frame.tobytes())
    with in_another_process(ask_and_freeze, trial.address, kind):
        await asyncio.sleep(1)
        await client.store.set("later", frame.tobytes())
        await client.replay("replay").add(np.ones(4 * MIB, np.uint8))
        working = asyncio.create_task(client.jobs("jobs").work(handler, concurrency=8))
        await trial.settle()
        working.cancel()
        await asyncio.gather(working, return_exceptions=True)


def rows():
    """For each: its limit, its load, what the limit allows in bytes, its trial, and its setting."""
    message = DEFAULT.message_bytes
    yield "message_bytes", "One array, into the store", message, large_value, {}
    yield "message_bytes", "One `many`", message, large_call, {}
    yield "message_bytes", "The answer to one `many`", message, large_answer, {}
    yield "message_bytes", "One sample of Atari frames", message, large_sample, {}
    yield "objects", "A list of arrays of 16 bytes", None, small_objects, {}
    scaled = {"weights_bytes": 1024 * MIB, "model_bytes": 1024 * MIB - HEADER_ROOM}
    yield "weights_bytes", "One `publish`", 1024 * MIB, large_weights, scaled
    yield "rows", "Rows of one byte", DEFAULT.rows, many_rows, {}
    yield "rows", "Rows of no bytes", None, empty_rows, {}
    yield "nest_depth", "Tuples in tuples", None, deep_nests, {}
    transition = np.zeros(4, np.float32), np.zeros(1, np.int8), np.zeros(4, np.float32)
    for load, value, keys_at_once, size in [
        ("Arrays of 4 MiB", np.ones(4 * MIB, np.uint8), 1, 2048 * MIB),
        ("Arrays of 16 KiB", np.ones(16 << 10, np.uint8), 50, 256 * MIB),
        ("Lists of small transitions", [transition] * 1000, 1, 256 * MIB),
        ("Dicts of numbers", [{"return": 0.5, "steps": 1000}] * 1000, 1, 256 * MIB),
        ("One number for each key", 0.5, 2000, 256 * MIB),
    ]:
        fill = functools.partial(fill_store, value, keys_at_once)
        yield "store_bytes", load, size, fill, {"store_bytes": size}
    pinned = DEFAULT.pinned_versions * 16 * MIB
    yield "pinned_versions", "Versions of 16 MiB", pinned, many_pins, {"model_bytes": 16 * MIB}
    credit = DEFAULT.credit_bytes
    puts = functools.partial(waiting_puts, np.ones(MIB, np.uint8), 200)
    yield "credit_bytes", "Puts of 1 MiB to a full queue", credit, puts, {}
    puts = functools.partial(waiting_puts, 0, 40_000)
    yield "credit_bytes", "Puts of one number to a full queue", credit, puts, {}
    budget = 4 * credit
    cap = budget + message  # Work that has already started may go on to this.
    for kind, allowed in [
        ("model outputs", budget),
        ("results of a function", cap),
        ("results of tasks", cap),
        ("store values", budget),
        ("store waits", cap),
        ("samples", cap),
        ("weights", budget),
    ]:
        asks = functools.partial(unread, kind)
        yield "credit_bytes", f"Unread {kind}", allowed, asks, {"model_bytes": 64 * MIB}


async def weigh(limit, load, allowed, run, setting):
    async with trial_of(**setting) as trial:
        await run(trial)
        growth = await trial.growth()
    scaled = " (lowered)" if limit in setting else ""
    size = f"{allowed / MIB:,.0f}{scaled}" if allowed else ""
    return f"`{limit}`", load, size, f"{growth / MIB:,.0f}"


async def count_files():
    """The server's open files for a client, as that uses more and more."""

    async def added():
        await asyncio.sleep(1)
        return await trial.client.call("files") - before

    async with trial_of() as trial:
        await asyncio.sleep(1)
        before = await trial.client.call("files")
        with asyncrl.connect_blocking(trial.address) as client:
            client.stats()
            found = [("Connected", await added())]
            versions = client.model("weights").versions()
            next(versions)
            found.append(("And following versions", await added()))
            client.model("zeros").many(np.zeros((100, 1024)))
            found.append(("And making large calls", await added()))
            for _ in range(3):
                client.call("zeros", np.zeros(1024))
            found.append(("And making them in a blocking thread", await added()))
        return [*found, ("Closed", await added())]


if __name__ == "__main__":
    only = arguments(__doc__, only="").only
    chosen = (row for row in rows() if only in f"{row[0]} {row[1]}")
    heading = ["Limit", "Load", "Allows, MiB", "Server's growth, MiB"]
    print_table(heading, (uvloop.run(weigh(*row)) for row in chosen))
    if only in "open files":
        print_table(["A client", "Open files"], uvloop.run(count_files()))
