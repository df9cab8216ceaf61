"""Calls a second through a server in another process, beside the limit and a plain baseline.

Each side has 256 coroutines that make one-row calls over TCP. Runs alternate, and the table
gives medians with their range.
"""

import argparse
import asyncio
import contextlib
import itertools
import multiprocessing
import statistics
import time

import msgpack
import numpy as np
import uvloop
import zmq
import zmq.asyncio

import asyncrl

CALLERS = 256
SMALL = (4, 64, 64, 2)
WIDE = (128, 512, 512, 512, 8)


def network(sizes, threads=1):
    import torch  # Here, so that the callers' process never loads it.

    torch.set_num_threads(threads)
    layers = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [torch.nn.Linear(inputs, outputs), torch.nn.ReLU()]
    return torch.nn.Sequential(*layers[:-1]).eval()


async def bare_forward(pipe, sizes, threads, seconds):
    """The limit: rows a second of the forward pass alone, at its best batch size."""
    import torch

    net, rates = network(sizes, threads), []
    with torch.inference_mode():
        for size in (64, 128, 256, 512, 1024, 2048):
            batch, rows = torch.randn(size, sizes[0]), 0
            net(batch)
            start = time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds / 6:
                rows += len(net(batch))
            rates.append(rows / elapsed)
    pipe.send(max(rates))


async def asyncrl_server(pipe, sizes):
    async with asyncrl.Server("tcp://127.0.0.1:0") as server:
        server.bind("policy", asyncrl.TorchModel(network(sizes), device="cpu"))
        pipe.send(server.address)
        await server.serve_forever()


@contextlib.asynccontextmanager
async def asyncrl_client(address):
    async with asyncrl.connect(address) as client:
        yield client.model("policy")


async def plain_server(pipe, sizes):
    """The baseline: one message for each call on `zmq.asyncio`, batched on the server."""
    import torch

    net, waiting = network(sizes), asyncio.Queue()
    socket = zmq.asyncio.Context().socket(zmq.ROUTER)
    pipe.send(f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}")

    async def receive():
        while True:
            peer, message = await socket.recv_multipart()
            waiting.put_nowait((peer, *msgpack.unpackb(message)))

    async def answer():
        while True:
            calls = [await waiting.get()]
            calls += [waiting.get_nowait() for _ in range(waiting.qsize())]
            batch = np.stack([np.frombuffer(row, np.float32) for _, _, row in calls])
            with torch.inference_mode():
                outputs = net(torch.from_numpy(batch)).numpy()
            for (peer, number, _), output in zip(calls, outputs, strict=True):
                await socket.send_multipart([peer, msgpack.packb((number, output.tobytes()))])

    await asyncio.gather(receive(), answer())


@contextlib.asynccontextmanager
async def plain_client(address):
    context, futures, numbers = zmq.asyncio.Context(), {}, itertools.count()
    socket = context.socket(zmq.DEALER)
    socket.connect(address)

    async def receive():
        while True:
            number, output = msgpack.unpackb(await socket.recv())
            futures.pop(number).set_result(np.frombuffer(output, np.float32))

    async def call(row):
        number = next(numbers)
        future = futures[number] = asyncio.get_running_loop().create_future()
        await socket.send(msgpack.packb((number, row.tobytes())))
        return await future

    receiver = asyncio.create_task(receive())
    yield call
    receiver.cancel()
    context.destroy(linger=0)


def run_coroutine(function, *args):
    uvloop.run(function(*args))


@contextlib.contextmanager
def in_another_process(function, *args):
    """Yield the first thing that the function sends."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=run_coroutine, args=(function, theirs, *args))
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


async def call_rate(client, width, seconds):
    async with client as call:
        calls, running = 0, True

        async def caller():
            nonlocal calls
            row = np.random.default_rng().standard_normal(width, np.float32)
            while running:
                await call(row)
                calls += 1

        callers = asyncio.gather(*(caller() for _ in range(CALLERS)))
        await asyncio.sleep(seconds / 4)
        before, start = calls, time.perf_counter()
        await asyncio.sleep(seconds)
        rate, running = (calls - before) / (time.perf_counter() - start), False
        await callers
    return rate


def served(server, client, sizes, seconds):
    with in_another_process(server, sizes) as address:
        return uvloop.run(call_rate(client(address), sizes[0], seconds))


def bare(sizes, threads, seconds):
    with in_another_process(bare_forward, sizes, threads, seconds) as rate:
        return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3.0)
    args = parser.parse_args()
    sides = {
        "wide, asyncrl": lambda: served(asyncrl_server, asyncrl_client, WIDE, args.seconds),
        "wide, bare forward pass": lambda: bare(WIDE, 1, args.seconds),
        "wide, bare on two threads": lambda: bare(WIDE, 2, args.seconds),
        "small, asyncrl": lambda: served(asyncrl_server, asyncrl_client, SMALL, args.seconds),
        "small, plain zmq.asyncio": lambda: served(plain_server, plain_client, SMALL, args.seconds),
    }
    rates = {name: [] for name in sides}
    for _ in range(args.rounds):
        for name, measure in sides.items():
            rates[name].append(measure())
    print(f"{'':28}{'rows/s':>10}{'range':>22}{'asyncrl / this':>16}")
    for name, measured in rates.items():
        median = statistics.median(measured)
        ours = statistics.median(rates[f"{name.split(',')[0]}, asyncrl"])
        spread = f"{min(measured):,.0f} to {max(measured):,.0f}"
        print(f"{name:28}{median:10,.0f}{spread:>22}{ours / median:16.2f}")


if __name__ == "__main__":
    main()
