"""Servers and callers for the inference benchmarks."""

import asyncio
import contextlib
import tempfile
import time
from typing import NamedTuple

import numpy as np
from measuring import from_another_process, in_another_process
from workloads import ROWS, network

import asyncrl


class Load(NamedTuple):
    rate: float
    p50: float
    """In microseconds, for one of the callers."""
    p99: float

    @classmethod
    def of(cls, rate, latencies):
        return cls(rate, *np.percentile(latencies or [np.nan], [50, 99]) * 1e6)


async def drive(call, row, callers, seconds):
    """Each of `callers` coroutines makes one call after another."""
    calls, running, latencies = 0, True, []

    async def caller():
        nonlocal calls
        while running:
            await call(row)
            calls += 1

    async def timed_caller():
        nonlocal calls
        while running:
            start = time.perf_counter()
            await call(row)
            latencies.append(time.perf_counter() - start)
            calls += 1

    await call(row)
    everyone = asyncio.gather(timed_caller(), *(caller() for _ in range(callers - 1)))
    await asyncio.sleep(seconds / 4)
    latencies.clear()
    before, start = calls, time.perf_counter()
    await asyncio.sleep(seconds)
    load, running = Load.of((calls - before) / (time.perf_counter() - start), latencies), False
    await everyone
    return load


@contextlib.asynccontextmanager
async def serving(name, address, max_batch=256, device="cpu", **options):
    async with asyncrl.Server(address) as server:
        model = asyncrl.TorchModel(network(name), device=device, **options)
        server.bind("policy", model, max_batch=max_batch)
        yield server


async def serve(pipe, name, address, options):
    async with serving(name, address, **options) as server:
        pipe.send(server.address)
        await server.serve_forever()


async def call_from(pipe, address, row, callers, seconds):
    async with asyncrl.connect(address) as client:
        pipe.send(await drive(client.model("policy"), row, callers, seconds))


async def _call_in_process(pipe, name, callers, seconds):
    async with serving(name, None) as server:
        await call_from(pipe, server, ROWS[name], callers, seconds)


def ours(name, callers, seconds, transport="tcp", **options):
    if transport == "in-process":
        return from_another_process(_call_in_process, name, callers, seconds)
    with tempfile.TemporaryDirectory() as folder:
        wanted = "tcp://127.0.0.1:0" if transport == "tcp" else f"ipc://{folder}/server"
        with in_another_process(serve, name, wanted, options) as address:
            return from_another_process(call_from, address, ROWS[name], callers, seconds)
