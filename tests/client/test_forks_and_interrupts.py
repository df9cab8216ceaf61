"""A client in a forked child, and a blocking client under Ctrl-C. Each runs in a fresh process."""

import subprocess
import sys

import pytest
from commands import Command

SERVER = """
import time, asyncrl
with asyncrl.serve_blocking("tcp://127.0.0.1:0") as server:
    server.bind("double", lambda rows: 2 * rows)
    print(server.address, flush=True)
    time.sleep(600)
"""

BLOCKING_FORK = """
import os, sys, numpy as np, asyncrl
with asyncrl.connect_blocking(sys.argv[1]) as client:
    double, row = client.model("double"), np.ones(2000)
    double(row)
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        assert (double(row) == 2).all()
    else:
        for call in (double, double.many, double.submit, lambda _: client.store.get("a", 0)):
            try:
                call(row)
            except asyncrl.Disconnected as error:
                print(error)
        with asyncrl.connect_blocking(sys.argv[1]) as own:
            assert own.call("double", 4) == 8
"""

ASYNC_FORK = """
import asyncio, multiprocessing, sys, numpy as np, asyncrl

async def in_child(client):
    double = client.model("double")
    for call in (double, double.many, double.stamped, lambda _: client.store.get("a", 0)):
        try:
            await call(np.ones(2000))
        except asyncrl.Disconnected as error:
            print(error, flush=True)

async def main():
    async with asyncrl.connect(sys.argv[1]) as client:
        await client.call("double", np.ones(2000))
        forking = multiprocessing.get_context("fork")
        child = forking.Process(target=lambda: asyncio.run(in_child(client)))
        child.start()
        child.join()
        assert (await client.call("double", np.ones(2000)) == 2).all()

asyncio.run(main())
"""

INTERRUPTS = """
import random, signal, sys, numpy as np, asyncrl
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
with asyncrl.connect_blocking(sys.argv[1]) as client:
    double = client.model("double")
    double(0)
    for number in range(3000):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(0.00001, 0.001))
            for size in random.choices([1, 2, 2000], k=1000):
                if number % 3 == 0:
                    assert client.store.get("absent", number) == number
                else:
                    assert double(np.full(size, number)).tolist() == [2 * number] * size
        except KeyboardInterrupt:
            pass
    assert double(21) == 42
"""


@pytest.fixture(scope="module")
def address():
    with Command("-c", SERVER, program=[sys.executable]) as server:
        yield server.until(server.output).strip()


def output_of(program, address):
    done = subprocess.run(
        [sys.executable, "-c", program, address], capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("program", [BLOCKING_FORK, ASYNC_FORK], ids=["blocking", "async"])
def test_a_forked_child_is_refused_at_once_and_its_parent_goes_on(address, program):
    assert output_of(program, address).count("open a new client in each child") == 4


def test_ctrl_c_at_any_moment_leaves_a_blocking_client_right_and_able_to_close(address):
    assert output_of(INTERRUPTS, address) == ""
