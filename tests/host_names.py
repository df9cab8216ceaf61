"""Servers and clients that go by host names. test_host_names.py gives it its own /etc/hosts."""

import asyncio
import fcntl
import socket
import struct
import time
import urllib.request

import pytest

import asyncrl
from asyncrl.run.roles.agent_servers import monitored
from asyncrl.transport import listen, subscribe
from asyncrl.transport.addresses import parse_address
from asyncrl.transport.sockets import Heartbeat

# glibc would answer a question for IPv4 with 127.0.0.1 if "six" were ::1.
HOSTS = "127.0.0.1 localhost four\n::1 localhost\nfd00::6 six\n"
PAIRS = [  # where the server listens, and the name that a client has for it
    ("six", "six"),
    ("[::]", "six"),
    ("four", "four"),
    ("[::]", "four"),
    ("localhost", "localhost"),
    ("127.0.0.1", "localhost"),
    ("[::1]", "localhost"),
    ("[::]", "localhost"),
]


def add_address_to_loopback():
    request = socket.inet_pton(socket.AF_INET6, "fd00::6")
    request += struct.pack("Ii", 128, socket.if_nametoindex("lo"))
    with socket.socket(socket.AF_INET6) as probe:
        fcntl.ioctl(probe, 0x8916, request)  # SIOCSIFADDR
        while True:
            try:
                return probe.bind(("fd00::6", 0))
            except OSError:  # The address is tentative for a moment.
                time.sleep(0.01)


async def calls_arrive_and_a_wrong_secret_is_named(bind, name):
    async with asyncrl.Server(f"{bind}:0", secret="right") as server:
        server.expose("double", lambda number: 2 * number)
        address = f"{name}:{parse_address(server.address).port}"
        async with asyncrl.connect(address, secret="right") as client:
            assert await client.call("double", 21) == 42
        with pytest.raises(asyncrl.Error, match="the secret is wrong"):
            async with asyncrl.connect(address, secret="wrong", timeout=20):
                pass


async def heartbeats_and_subscriptions_arrive(bind, name):
    beaten, subscribed = asyncio.Event(), asyncio.Event()
    address = parse_address(f"{bind}:0")
    listener = listen(address, address, None, lambda *_: beaten.set(), lambda _: subscribed.set())
    heartbeat = Heartbeat(parse_address(f"{name}:{listener.address.port}"), None, b"alive", 0.01)
    subscriber = subscribe(parse_address(f"{name}:{listener.broadcast.port}"), None, print)
    subscriber.subscribe(b"news")
    await beaten.wait()
    await subscribed.wait()
    heartbeat.close()
    subscriber.close()
    await listener.close()


async def metrics_are_served(bind, name):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    async with asyncrl.Server() as server, monitored(server, f"{bind}:9750", 60):
        with await asyncio.to_thread(direct.open, f"http://{name}:9750/healthz") as reply:
            assert reply.read() == b"ok\n"


async def a_name_may_appear_after_the_client_has_started():
    async def call():
        async with asyncrl.connect("late:7750", secret="right") as client:
            return await client.stats()

    async with asyncrl.Server("six:7750", secret="right"):
        calling = asyncio.create_task(call())
        await asyncio.wait([calling], timeout=0.3)
        with open("/etc/hosts", "a") as hosts:
            hosts.write("fd00::6 late\n")
        assert (await calling)["address"] == "tcp://six:7750"


async def main():
    add_address_to_loopback()
    async with asyncio.timeout(60):
        for bind, name in PAIRS:
            print(bind, name, flush=True)
            await heartbeats_and_subscriptions_arrive(bind, name)
            await metrics_are_served(bind, name)
        await asyncio.gather(*(calls_arrive_and_a_wrong_secret_is_named(*pair) for pair in PAIRS))
        await a_name_may_appear_after_the_client_has_started()


if __name__ == "__main__":
    asyncio.run(main())
