"""What a call costs at ten times the callers, clients and row size, and memory and import times."""

import asyncio
import contextlib
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from calling import drive, serving
from measuring import (
    alternate,
    arguments,
    from_another_process,
    in_another_process,
    print_table,
    spread,
)
from workloads import ROWS

import asyncrl

CASES = {  # the network, clients, callers in each, and bytes a row
    "256 callers": ("small", 1, 256, 16),
    "2,560 callers": ("small", 1, 2560, 16),
    "10,000 callers": ("small", 1, 10_000, 16),
    "4 clients of 64": ("small", 4, 64, 16),
    "40 clients of 64": ("small", 40, 64, 16),
    "2.8 kB rows, no model": ("nothing", 1, 256, 2822),
    "28 kB rows, no model": ("nothing", 1, 256, 28_224),
}


async def serve(pipe, name):
    async with serving(name, "tcp://127.0.0.1:0", max_batch=1024) as server:
        pipe.send((server.address, psutil.Process().pid))
        await server.serve_forever()


async def load(pipe, server, case, seconds):
    """Calls a second, and each side's CPU microseconds a call."""
    (address, pid), (name, count, callers, size) = server, CASES[case]
    row = ROWS[name] if name == "small" else np.ones(size, np.uint8)
    async with contextlib.AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(asyncrl.connect(address)) for _ in range(count)]

        async def totals():
            rows = (await clients[0].stats())["keys"]["policy"]["rows"]
            return np.array([rows, sum(psutil.Process(pid).cpu_times()[:2]), time.process_time()])

        before = await totals()
        driven = (drive(client.model("policy"), row, callers, seconds) for client in clients)
        rate = sum(one.rate for one in await asyncio.gather(*driven))
        rows, *spent = await totals() - before
    pipe.send((rate, *(1e6 * one / rows for one in spent)))


async def waiting_bytes(pipe):
    """Of client and server together, with the caller's own task."""
    async with asyncrl.Server() as server, asyncrl.connect(server) as client:
        server.bind("f", abs, max_batch=10**6, min_batch=10**6, max_wait=float("inf"))
        before = psutil.Process().memory_info().rss
        calls = [asyncio.create_task(client.call("f", ROWS["small"])) for _ in range(10_000)]
        while (await client.stats())["keys"]["f"]["waiting_rows"] < len(calls):
            pass
        pipe.send((psutil.Process().memory_info().rss - before) / len(calls))
        await asyncio.Future()


class Gigabyte:
    def __init__(self):
        self._weights = {"w": np.zeros(250_000_000, np.float32)}

    def run(self, method, args, kwargs):
        return args[0]

    def weights(self):
        return self._weights

    def load(self, weights):
        self._weights = weights

    def clone(self):
        return Gigabyte()


async def serve_gigabyte(pipe):
    async with asyncrl.Server("tcp://127.0.0.1:0") as server:
        server.bind("policy", Gigabyte())
        pipe.send(server.address)
        await server.serve_forever()


async def publish_gigabyte(pipe, address):
    async with asyncrl.connect(address) as client:
        model, longest = client.model("policy"), 0.0
        publishing = asyncio.create_task(model.publish(Gigabyte().weights()))
        while not publishing.done():
            start = time.perf_counter()
            await model(1.0)
            longest = max(longest, time.perf_counter() - start)
        await publishing
        pipe.send(1000 * longest)


def longest_call():
    with in_another_process(serve_gigabyte) as address:
        return from_another_process(publish_gigabyte, address)


def import_seconds(code):
    timed = f"import time; t = time.perf_counter(); {code}; print(time.perf_counter() - t)"
    return float(subprocess.check_output([sys.executable, "-c", timed]))


def worker_megabytes():
    with tempfile.TemporaryDirectory() as folder:
        endless = "--set=stop.mean_return=none"
        command = [sys.executable, "-m", "asyncrl", "train", endless, "--out", folder]
        with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as train:
            while not Path(folder, "metrics.jsonl").exists():
                time.sleep(0.1)
            time.sleep(2)
            (worker,) = (one for one in train.children() if "worker 0" in one.cmdline())
            resident = worker.memory_info().rss
            train.terminate()
    return resident / 1e6


def main():
    args = arguments(__doc__, rounds=3, seconds=2.0)
    with in_another_process(serve, "small") as small, in_another_process(serve, "nothing") as none:
        sides = {
            case: functools.partial(
                from_another_process, load, small if name == "small" else none, case, args.seconds
            )
            for case, (name, *_) in CASES.items()
        }
        results = alternate(sides, args.rounds)
    rows = []
    for case, runs in results.items():
        rates, *costs = zip(*runs, strict=True)
        rows.append((case, spread(rates), *(f"{statistics.median(one):.1f}" for one in costs)))
    print_table(["Load", "Calls/s", "Server CPU, µs a call", "Client CPU, µs a call"], rows)
    sides = {
        "Bytes for each of 10,000 waiting calls": lambda: from_another_process(waiting_bytes),
        "The longest call during a 1 GB publish, ms": longest_call,
        "`import asyncrl`, ms": lambda: 1000 * import_seconds("import asyncrl"),
        "With the client, ms": lambda: 1000 * import_seconds("from asyncrl import connect"),
        "A CartPole worker, MB": worker_megabytes,
    }
    results = alternate(sides, args.rounds)
    print_table(["Cost", "Median (range)"], [(name, spread(one)) for name, one in results.items()])


if __name__ == "__main__":
    main()
