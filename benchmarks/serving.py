"""`asyncrl serve --model` beside LitServe, a batching server for HTTP. Each has 64 callers.

LitServe runs with each of a few waits for a batch to fill, and its best is the one to compare.
"""

import asyncio
import base64
import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from calling import call_from, drive
from measuring import alternate, arguments, from_another_process, keeping_memory, print_rates
from workloads import ROWS, network

CALLERS = 64
WAITS = 0.001, 0.005, 0.02
small, cnn = functools.partial(network, "small"), functools.partial(network, "cnn")


@contextlib.contextmanager
def listening(*words):
    """Run Python with these arguments and a free port, and yield the port once it is open."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    process = subprocess.Popen(
        [sys.executable, *(word.format(port=port) for word in words)],
        cwd=Path(__file__).parent,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        while process.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield port
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def ours(name, seconds):
    words = f"-m asyncrl serve --model policy=serving:{name} --bind 127.0.0.1:{{port}}"
    with listening(*words.split()) as port:
        address = f"tcp://127.0.0.1:{port}"
        return from_another_process(call_from, address, ROWS[name], CALLERS, seconds).rate


async def call_by_http(pipe, port, row, seconds):
    import aiohttp

    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session:

        async def call(row):
            body = {"row": base64.b64encode(row).decode()}
            async with session.post("/predict", json=body, raise_for_status=True) as response:
                return np.float32(await response.json())

        while (await session.get("/health")).status != 200:
            await asyncio.sleep(0.1)
        pipe.send(await drive(call, row, CALLERS, seconds))


def theirs(name, seconds, wait):
    with listening("litserve_peer.py", name, str(wait), "{port}", str(CALLERS)) as port:
        return from_another_process(call_by_http, port, ROWS[name], seconds).rate


if __name__ == "__main__":
    args = arguments(__doc__, rounds=3, seconds=2.0)
    for name, title in ("small", "4→64→64→2"), ("cnn", "Nature CNN"):
        sides = {"asyncrl": functools.partial(ours, name, args.seconds)}
        for wait in WAITS:
            sides[f"LitServe, waiting {wait * 1000:g} ms"] = functools.partial(
                theirs, name, args.seconds, wait
            )
        with keeping_memory():
            print_rates(f"{title}, {CALLERS} callers", "Calls/s", alternate(sides, args.rounds))
