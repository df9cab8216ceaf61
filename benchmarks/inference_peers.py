"""Other ways to batch one-row calls. Each function takes (network, callers, seconds)."""

import asyncio
import collections
import contextlib
import itertools
import logging
import time

import msgpack
import numpy as np
import zmq
import zmq.asyncio
from calling import Load, drive
from measuring import from_another_process, in_another_process
from workloads import ROWS, forward, network


def keep_in_flight(submit, callers, seconds):
    """For peers that return futures: one thread with many in flight, which beats many threads."""
    flying, latencies, calls = collections.deque(), [], 0
    for duration in (seconds / 4, seconds):
        latencies, calls, start = [], 0, time.perf_counter()
        while (now := time.perf_counter()) < start + duration:
            flying.append((now, submit()))
            if len(flying) >= callers:
                sent, future = flying.popleft()
                future.result()
                calls += 1
                if calls % callers == 0:
                    latencies.append(time.perf_counter() - sent)
    return Load.of(calls / (now - start), latencies)


async def _torchrl(pipe, name, callers, seconds):
    import torch
    from tensordict import TensorDict
    from torchrl.modules.inference_server import InferenceServer, ThreadingTransport

    def collate(items):  # Faster than its own, and than stacking the TensorDicts.
        return TensorDict({"x": torch.stack([item.get("x") for item in items])}, [len(items)])

    def policy(batch):
        return TensorDict({"y": net(batch.get("x"))}, batch.batch_size)

    net = network(name)
    row, transport = TensorDict({"x": torch.from_numpy(ROWS[name])}), ThreadingTransport()
    options = {"collate_fn": collate, "collect_stats": False, "policy_version_key": None}
    with InferenceServer(policy, transport, max_batch_size=256, **options):
        client = transport.client()
        pipe.send(keep_in_flight(lambda: client.submit(row), callers, seconds))


def torchrl(*work):
    return from_another_process(_torchrl, *work)


_PORTAL = {"max_send_queue": 4096, "max_recv_queue": 4096, "logging": False}


async def _portal_server(pipe, name, batch):
    import portal

    port = portal.free_port()
    portal.setup(serverkw={"host": "127.0.0.1"})
    server = portal.BatchServer(port, process=False, **_PORTAL)
    server.bind("policy", forward(name), batch=batch)
    server.start(block=False)
    pipe.send(port)
    await asyncio.Future()


async def _portal_client(pipe, port, name, callers, seconds):
    import portal

    client = portal.Client(f"127.0.0.1:{port}", maxinflight=2 * callers, **_PORTAL)
    pipe.send(keep_in_flight(lambda: client.policy(ROWS[name]), callers, seconds))


def portal(name, callers, seconds):
    """Its batches run only when full, so they take half of the callers."""
    with in_another_process(_portal_server, name, max(1, callers // 2)) as port:
        return from_another_process(_portal_client, port, name, callers, seconds)


def _batching(function):
    """An async function of one row, whose calls share batches."""
    waiting = []

    def run():
        rows, futures = zip(*waiting, strict=True)
        waiting.clear()
        for future, output in zip(futures, function(np.stack(rows)), strict=True):
            future.set_result(output)

    def call(row):
        loop = asyncio.get_running_loop()
        if not waiting:
            loop.call_soon(run)
        waiting.append((row, future := loop.create_future()))
        return future

    return call


async def _ray(pipe, name, callers, seconds):
    import ray

    class Policy:
        def __init__(self):
            self._call = _batching(forward(name))

        async def call(self, row):
            return await self._call(row)

    ray.init(num_cpus=2, include_dashboard=False, logging_level=logging.ERROR)
    actor = ray.remote(max_concurrency=2 * callers)(Policy).remote()
    load = await drive(actor.call.remote, ROWS[name], callers, seconds)
    ray.shutdown()
    pipe.send(load)


def ray(*work):
    return from_another_process(_ray, *work)


async def _plain_server(pipe, name):
    run, waiting, like = forward(name), asyncio.Queue(), ROWS[name]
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
            batch = np.stack([np.frombuffer(row, like.dtype) for _, _, row in calls])
            for (peer, number, _), output in zip(calls, run(batch), strict=True):
                await socket.send_multipart([peer, msgpack.packb((number, output.tobytes()))])

    await asyncio.gather(receive(), answer())


async def _plain_client(pipe, address, name, callers, seconds):
    futures, numbers = {}, itertools.count()
    socket = zmq.asyncio.Context().socket(zmq.DEALER)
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
    pipe.send(await drive(call, ROWS[name], callers, seconds))
    receiver.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await receiver


def plain(name, callers, seconds):
    """The baseline: one message for each call on `zmq.asyncio`, batched on the server."""
    with in_another_process(_plain_server, name) as address:
        return from_another_process(_plain_client, address, name, callers, seconds)
