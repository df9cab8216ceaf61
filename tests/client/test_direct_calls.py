"""Model calls that a blocking client makes in its caller's thread, and the blocking server."""

import concurrent.futures
import contextlib
import math
import signal
import threading
import time

import numpy as np
import pytest
from fakes import Scale, factor, free_address

import asyncrl
from asyncrl.concurrency.blocking import LoopThread


def wait_for_rows(client, count):
    deadline = time.monotonic() + 20
    while client.stats()["keys"]["f"]["waiting_rows"] != count:
        assert time.monotonic() < deadline


@contextlib.contextmanager
def serving(address="tcp://127.0.0.1:0", scale=2, secret=None, **batching):
    with asyncrl.serve_blocking(address, secret=secret) as server:
        server.bind("f", Scale(scale), **batching)
        yield server


@pytest.fixture(params=[None, "open sesame"], ids=["plain", "secret"])
def secret(request):
    return request.param


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
def test_a_lone_caller_never_crosses_to_the_loop(secret, scheme, tmp_path, monkeypatch):
    address = "tcp://127.0.0.1:0" if scheme == "tcp" else f"ipc://{tmp_path}/s"
    with (
        serving(address, secret=secret) as server,
        asyncrl.connect_blocking(server.address, secret=secret) as client,
    ):
        model = client.model("f")
        stamped = model.stamped
        with model.pinned() as frozen:
            model.publish(factor(3))
            with monkeypatch.context() as patch:
                patch.delattr(LoopThread, "submit")
                assert (frozen(1.0), stamped(1.0), client.call("f", 2.0)) == (2, (3, 1), 6)
                assert list(frozen.many(np.ones(2))) == [2, 2]
                with pytest.raises(asyncrl.RemoteError):
                    model("text")
                assert model(1.0) == 3
        with pytest.raises(asyncrl.RequestError, match="released"):
            frozen(1.0)


def test_a_many_of_several_pieces_comes_back_whole(secret):
    rows = np.arange(1_500_000.0).reshape(300, -1)
    with (
        serving(secret=secret) as server,
        asyncrl.connect_blocking(server.address, secret=secret) as client,
    ):
        for _ in range(2):  # The first goes through the socket, and the second through memory.
            np.testing.assert_array_equal(client.model("f").many(rows), 2 * rows)


def test_a_restart_resends_the_blocked_call_and_loses_only_the_old_pin(secret, pool):
    address = free_address()
    with contextlib.ExitStack() as first:
        server = first.enter_context(serving(address, secret=secret))
        with asyncrl.connect_blocking(address, secret=secret) as client:
            model = client.model("f")
            with model.pinned() as frozen:
                assert frozen(1.0) == 2
                server.configure("f", min_batch=2, max_wait=math.inf)
                blocked = pool.submit(model, 1.0)
                wait_for_rows(client, 1)
                first.close()
                second = asyncrl.Server(address, secret=secret)
                second.bind("f", Scale(5))
                with LoopThread("server") as thread:
                    thread.run(second.__aenter__)
                    try:
                        assert blocked.result(20) == 5
                        with model.pinned() as fresh:
                            assert fresh(1.0) == 5
                        with pytest.raises(asyncrl.SessionLost):
                            frozen(1.0)
                    finally:
                        thread.run(second.__aexit__)


def test_a_server_that_stays_away_fails_the_call(secret):
    with contextlib.ExitStack() as first:
        server = first.enter_context(serving(secret=secret))
        with asyncrl.connect_blocking(server.address, secret=secret, timeout=1) as client:
            assert client.call("f", 1.0) == 2
            first.close()
            with pytest.raises(asyncrl.Disconnected, match="no answer"):
                client.call("f", 1.0)


def test_the_timeout_may_be_endless():
    with serving() as server, asyncrl.connect_blocking(server.address, timeout=math.inf) as client:
        assert client.call("f", 1.0) == 2


def test_ctrl_c_cancels_the_call_and_the_next_gets_its_own_answer(secret, pool):
    def interrupt():
        wait_for_rows(client, 1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        serving(secret=secret, min_batch=2, max_wait=math.inf) as server,
        asyncrl.connect_blocking(server.address, secret=secret) as client,
        contextlib.ExitStack() as exits,
    ):
        exits.callback(signal.signal, signal.SIGINT, former)
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            client.call("f", 1.0)
        wait_for_rows(client, 0)
        server.configure("f", min_batch=1)
        assert client.call("f", 10.0) == 20


def test_closing_frees_a_blocked_thread_and_leaves_no_session(secret, pool):
    with (
        serving(secret=secret, min_batch=2, max_wait=math.inf) as server,
        asyncrl.connect_blocking(server) as watcher,
    ):
        with asyncrl.connect_blocking(server.address, secret=secret) as client:
            model = client.model("f")
            blocked = pool.submit(model, 1.0)
            wait_for_rows(watcher, 1)
        assert isinstance(blocked.exception(20), asyncrl.Disconnected)
        with pytest.raises(asyncrl.Disconnected, match="closed"):
            model(1.0)
        stats = watcher.stats()
        assert (stats["clients"], stats["keys"]["f"]["waiting_rows"]) == (1, 0)


def test_submitted_calls_share_a_batch_and_can_be_cancelled():
    with (
        serving(min_batch=3, max_wait=math.inf) as server,
        asyncrl.connect_blocking(server.address) as client,
    ):
        model, x = client.model("f"), np.ones(1)
        unwanted = model.submit(x)
        wait_for_rows(client, 1)
        assert unwanted.cancel()
        wait_for_rows(client, 0)
        futures = []
        for value in range(3):
            x[0] = value
            futures.append(model.submit(x))
        assert [future.result(20)[0] for future in futures] == [0, 2, 4]
        assert isinstance(model.submit(object()).exception(20), asyncrl.RequestError)


def test_a_blocking_server_takes_any_thread_and_frees_its_address(pool):
    with serving() as server, asyncrl.connect_blocking(server.address) as client:
        list(pool.map(lambda n: server.bind(f"g{n}", Scale(n)), range(4)))
        assert [client.call(f"g{n}", 1.0) for n in range(4)] == [0, 1, 2, 3]
        server.add_queue("q", 1)
        with client.queue("q").slot() as put:
            put("item")
        with client.queue("q").taken(1) as items:
            assert items == ["item"]
        with pytest.raises(asyncrl.ConfigError, match="taken"):
            server.add_queue("q")
        with pytest.raises(asyncrl.ConfigError), asyncrl.serve_blocking(server.address):
            pass
    with pytest.raises(asyncrl.Disconnected, match="closed"):
        server.add_queue("late")
    with serving(server.address):
        pass
