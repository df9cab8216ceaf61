"""Objects in children of the fork server."""

import asyncio
import functools
import os
import signal
import threading

import numpy as np
import pytest
from fakes import until

from asyncrl.concurrency.tasks import resolve
from asyncrl.rollout.hosting.fork_server import ENV_FORKS
from asyncrl.rollout.hosting.remote import Remote


class Target:
    def pids(self):
        return os.getpid(), os.getppid()

    def arrays(self, value, *sizes):
        return [np.full(size, value, np.uint8) for size in sizes]

    def echo(self, value):
        return value

    def draw(self):
        return np.random.random()

    def crash(self):
        os.kill(os.getpid(), signal.SIGSEGV)


@pytest.fixture
def remote():
    remotes = []
    yield lambda: remotes.append(Remote(Target(), ENV_FORKS)) or remotes[-1]
    for one in remotes:
        one.kill()


def started(remote, method, *args):
    future = asyncio.get_running_loop().create_future()
    remote.start(method, args, functools.partial(resolve, future))
    return future


async def test_many_children_need_no_threads_and_share_no_generator(remote):
    threads = threading.active_count()
    draws = await asyncio.gather(*(started(remote(), "draw") for _ in range(20)))
    assert len(set(draws)) == 20
    assert threading.active_count() <= threads


async def test_answers_of_any_size_come_whole_and_keep_their_values(remote):
    child, sizes = remote(), [1, 4095, 4096, 70_000, 3_000_000]
    answers = await asyncio.gather(*(started(child, "arrays", value, *sizes) for value in (1, 2)))
    for value, arrays in enumerate(answers, 1):
        assert [(len(array), set(array[:: len(array) // 9 + 1])) for array in arrays] == [
            (size, {value}) for size in sizes
        ]
        assert all(array.flags.writeable for array in arrays)
    text = "x" * 1_000_000
    assert await started(child, "echo", text) == text


async def test_a_crash_is_told_with_its_status_and_spares_the_others(remote):
    crashing, other = remote(), remote()
    with pytest.raises(RuntimeError, match="ended with status -11"):
        await started(crashing, "crash")
    assert other.call("echo", 3) == 3


async def test_a_killed_child_is_gone_and_a_killed_fork_server_comes_back(remote):
    child = remote()
    pid, server = child.call("pids")
    child.kill()
    await until(lambda: not os.path.exists(f"/proc/{pid}"))
    os.kill(server, signal.SIGKILL)
    await until(lambda: ENV_FORKS._process.poll() is not None)
    assert remote().call("pids")[1] != server
