"""One network's calls a second on a device: eager, captured and compiled, beside its bare pass.

gpu.py runs this. Each path has a server of its own, which sits idle during the others' turns.
"""

import asyncio
import concurrent.futures
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from calling import serving
from measuring import arguments, in_another_process, print_table, spread
from workloads import ROWS, bare_rate, network

import asyncrl

_START_SECONDS = 110
PATHS = {
    "eager": {},
    "captured": {"graphs": True},
    "compiled": {"compile": True},
    "compiled and captured": {"compile": True, "graphs": True},
}


class Work(NamedTuple):
    network: str
    precision: str
    max_batch: int
    callers: int
    """In each client process."""


WORK = {
    ("resnet", "card"): Work("resnet", "bfloat16", 1024, 256),
    ("small", "card"): Work("small", "float32", 8192, 2048),
    ("resnet", "cpu"): Work("resnet-mini", "float32", 32, 32),
    ("small", "cpu"): Work("small", "float32", 1024, 256),
}


class Reading(NamedTuple):
    rate: float
    batch: float = 0.0
    cores: float = 0.0
    """Of the server's process."""
    on_path: float = 0.0
    """The share of batches that took the path that was asked for."""


async def serve(pipe, work, address, options):
    options |= {"max_batch": work.max_batch, "precision": work.precision}
    async with serving(work.network, address, **options) as server:
        server.expose("cpu_seconds", time.process_time)
        async with asyncrl.connect(server) as client:  # Compile and capture before any clock runs.
            for rows in (1, work.max_batch // 2, work.max_batch * 3 // 4, work.max_batch):
                await client.model("policy").many(np.stack([ROWS[work.network]] * rows))
        pipe.send(server.address)
        await server.serve_forever()


async def call_for_ever(pipe, work, address):
    row = ROWS[work.network]

    async def caller():
        while True:
            await policy(row)

    async with asyncrl.connect(address) as client:
        policy = client.model("policy")
        await policy(row)
        pipe.send("calling")
        await asyncio.gather(*(caller() for _ in range(work.callers)))


def served(address, path, work, clients, seconds):
    """The server's own count, over a window in which every client is calling."""

    def totals():
        key = watcher.stats()["keys"]["policy"]
        batches, on_path = sum(key["paths"].values()), key["paths"].get(path, 0)
        cpu = watcher.call("cpu_seconds")
        return np.array([time.perf_counter(), key["rows"], batches, on_path, cpu])

    with asyncrl.connect_blocking(address) as watcher, contextlib.ExitStack() as running:
        callers = [in_another_process(call_for_ever, work, address) for _ in range(clients)]
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(running.enter_context, callers))
        time.sleep(seconds / 2)
        before = totals()
        time.sleep(seconds)
        wall, rows, batches, on_path, cpu = totals() - before
    return Reading(rows / wall, rows / batches, cpu / wall, on_path / batches)


def main():
    args = arguments(__doc__, rounds=3, seconds=2.0, device="cuda", work="resnet", paths="all")
    work = WORK[args.work, "cpu" if args.device == "cpu" else "card"]
    clients = min(14, max(1, len(os.sched_getaffinity(0)) - 2))
    paths = list(PATHS) if args.paths == "all" else args.paths.split(",")
    net = network(work.network).to(args.device)
    sizes = [work.max_batch // share for share in (4, 2, 1)]
    bare = net, ROWS[work.network], sizes, args.seconds, args.device, work.precision
    results, failed = {"Bare pass": [], **{path: [] for path in paths}}, []

    def note(name, reading):
        """At once, so that a later hang loses nothing."""
        results[name].append(reading)
        print(f"{name}: {reading.rate:,.0f} calls/s", file=sys.stderr)

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:

        def start(path):
            options = PATHS[path] | {"device": args.device}
            address = f"ipc://{folder}/{paths.index(path)}"
            return running.enter_context(in_another_process(serve, work, address, options))

        pool = running.enter_context(ThreadPoolExecutor(len(paths)))
        servers = {path: pool.submit(start, path) for path in paths}
        concurrent.futures.wait(servers.values(), _START_SECONDS)
        for _ in range(args.rounds):
            note("Bare pass", Reading(bare_rate(*bare)))
            for path in [path for path in paths if path not in failed]:
                try:
                    note(path, served(servers[path].result(0), path, work, clients, args.seconds))
                except Exception:  # The others go on.
                    traceback.print_exc()
                    failed.append(path)
        for child in multiprocessing.active_children():  # One may still be compiling.
            child.kill()

    limit = statistics.median(reading.rate for reading in results["Bare pass"])
    rows = []
    for name, readings in results.items():
        if name in failed:
            continue
        middle = Reading(*np.median(readings, axis=0))
        served_only = f"{middle.batch:,.0f}", f"{middle.cores:.1f}", f"{middle.on_path:.0%}"
        rates = spread([reading.rate for reading in readings]), f"{middle.rate / limit:.2f}"
        rows.append([name, *rates, *(served_only if middle.batch else [""] * 3)])
    rows += [[path, "FAILED", *[""] * 4] for path in failed]
    title = f"{work.network}, {work.precision}, {clients} × {work.callers:,} callers"
    print_table([title, "Calls/s", "÷ bare", "Batch", "Server's cores", "On that path"], rows)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
