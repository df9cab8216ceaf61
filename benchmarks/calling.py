"""Servers and callers for the inference benchmarks."""

import asyncio
import contextlib
import functools
import multiprocessing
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
async def serving(name, address, max_batch=256, device="cpu", inline=False, secret="", **options):
    async with asyncrl.Server(address, secret=secret) as server:
        model = asyncrl.TorchModel(network(name), device=device, **options)
        server.bind("policy", model, max_batch=max_batch, inline=inline)
        yield server


async def serve(pipe, name, address, options):
    async with serving(name, address, **options) as server:
        pipe.send(server.address)
        await server.serve_forever()


async def call_from(pipe, address, row, callers, seconds):
    async with asyncrl.connect(address) as client:
        pipe.send(await drive(client.model("policy"), row, callers, seconds))


def ours(name, callers, seconds, inline=False):
    with in_another_process(serve, name, "tcp://127.0.0.1:0", {"inline": inline}) as address:
        return from_another_process(call_from, address, ROWS[name], callers, seconds)


def _call_alone(open_call, row, seconds, everyone_is_ready, results):
    with open_call() as call:
        call(row)
        everyone_is_ready.wait()
        for duration in (seconds / 4, seconds):
            latencies, start = [], time.perf_counter()
            while (sent := time.perf_counter()) < start + duration:
                call(row)
                latencies.append(time.perf_counter() - sent)
        results.put((len(latencies) / (sent - start), latencies))


def crowd(open_calls, name, seconds):
    """Each of `open_calls` gives a blocking call, which a process of its own makes in a loop."""
    spawn = multiprocessing.get_context("spawn")
    shared = ROWS[name], seconds, spawn.Barrier(len(open_calls)), spawn.Queue()
    processes = [spawn.Process(target=_call_alone, args=(one, *shared)) for one in open_calls]
    for process in processes:
        process.start()
    try:
        rates, latencies = zip(*(shared[-1].get(timeout=300) for _ in processes), strict=True)
    finally:
        for process in processes:
            process.kill()
            process.join()
    return Load.of(sum(rates), latencies[0])


@contextlib.contextmanager
def _blocking_call(address, secret):
    with asyncrl.connect_blocking(address, secret=secret) as client:
        yield client.model("policy")


def our_crowd(name, processes, seconds, secret=""):
    """With a secret, callers use libzmq in place of a plain socket."""
    with in_another_process(serve, name, "tcp://127.0.0.1:0", {"secret": secret}) as address:
        open_call = functools.partial(_blocking_call, address, secret)
        return crowd([open_call] * processes, name, seconds)
