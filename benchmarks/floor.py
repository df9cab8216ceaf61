"""The least that a batched call over ZeroMQ costs in Python, as a limit to measure against.

It promises nothing: no sessions, credit, versions or checks, and one shape of row. A message is a
count and the rows' bytes, and answers come back in order. Large rows go through shared memory, and
a quick forward pass runs on the server's loop.
"""

import asyncio
import collections
import contextlib
import functools
import struct
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import zmq
from calling import crowd, drive
from measuring import from_another_process, in_another_process
from workloads import ROWS, forward

HEADER = struct.Struct("<iq")  # rows, and the first one's place in shared memory or -1
PLACES = 1024
QUICK = ("small", "nothing")
EVENTS, POLLIN, SNDMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)


def on_messages(socket, take_all):
    """Returns what to call after a send, which can swallow the descriptor's edge."""
    loop = asyncio.get_running_loop()

    def look():
        while socket.get(EVENTS) & POLLIN:
            take_all()

    loop.add_reader(socket.fileno(), look)
    return functools.partial(loop.call_soon, look)


async def serve(pipe, name, memory_name):
    run, like, thread = forward(name), ROWS[name], ThreadPoolExecutor(1)
    memory = SharedMemory(memory_name)
    shared = np.ndarray((PLACES, *like.shape), like.dtype, memory.buf)
    socket, loop = zmq.Context().socket(zmq.ROUTER), asyncio.get_running_loop()

    def take_all():
        senders, parts = [], []
        while not parts or (name in QUICK and socket.get(EVENTS) & POLLIN):
            senders.append(socket.recv())
            count, place = HEADER.unpack_from(frame := socket.recv())
            inline = place < 0 and np.ndarray((count, *like.shape), like.dtype, frame, HEADER.size)
            parts.append(inline if place < 0 else shared[place : place + count])
        if name in QUICK:
            answer(senders, parts, run(np.concatenate(parts)))
        else:
            running = loop.run_in_executor(thread, lambda: run(np.concatenate(parts)))
            running.add_done_callback(lambda done: (answer(senders, parts, done.result()), look()))

    def answer(senders, parts, output):
        for sender, part in zip(senders, parts, strict=True):
            socket.send(sender, SNDMORE)
            socket.send(output[: len(part)].tobytes())
            output = output[len(part) :]

    look = on_messages(socket, take_all)
    pipe.send(f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}")
    look()
    await asyncio.Future()


async def call_from(pipe, address, memory_name, name, callers, seconds):
    like, loop, half = ROWS[name], asyncio.get_running_loop(), max(1, callers // 2)
    memory = SharedMemory(memory_name)
    shared = np.ndarray((PLACES, *like.shape), like.dtype, memory.buf)
    is_large, first = like.nbytes >= 4096, 0
    socket = zmq.Context().socket(zmq.DEALER)
    socket.connect(address)
    rows, futures, sent = [], [], collections.deque()

    def send():
        nonlocal futures, first
        if futures:
            socket.send(HEADER.pack(len(futures), first if is_large else -1) + b"".join(rows))
            sent.append(futures)
            first = first + len(futures) if first + len(futures) + half <= 2 * callers else 0
            futures = []
            rows.clear()
            look()

    async def call(row):
        if is_large:
            shared[first + len(futures)] = row
        else:
            rows.append(row.tobytes())
        futures.append(future := asyncio.Future(loop=loop))
        if len(futures) == half:
            send()
        elif len(futures) == 1:
            loop.call_soon(send)
        return await future

    def take_one():
        waiting = sent.popleft()
        outputs = np.frombuffer(socket.recv(), np.float32).reshape(len(waiting), -1)
        for future, output in zip(waiting, outputs, strict=True):
            future.set_result(output.copy())

    look = on_messages(socket, take_one)
    pipe.send(await drive(call, like, callers, seconds))


@contextlib.contextmanager
def serving(name):
    memory = SharedMemory(create=True, size=PLACES * ROWS[name].nbytes)
    try:
        with in_another_process(serve, name, memory.name) as address:
            yield address, memory.name
    finally:
        memory.unlink()


def floor(name, callers, seconds):
    with serving(name) as server:
        return from_another_process(call_from, *server, name, callers, seconds)


@contextlib.contextmanager
def _blocking_call(address):
    def call(row):
        socket.send(HEADER.pack(1, -1) + row.tobytes())
        return np.frombuffer(socket.recv(), np.float32).copy()

    with zmq.Context().socket(zmq.DEALER) as socket:
        socket.connect(address)
        yield call


def floor_crowd(name, processes, seconds):
    with serving(name) as (address, _):
        return crowd([functools.partial(_blocking_call, address)] * processes, name, seconds)
