"""Without a secret, a server admits only the user that runs it."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile

import pytest
from wire_client import WireClient

import asyncrl
from asyncrl.transport.peers import is_our_user

OTHER_USER = """
import os, sys, asyncrl
address, secret = sys.argv[1:]
with asyncrl.connect_blocking(address, secret=secret) as client:
    client.store.set("own user", True)
os.setuid(65534)
try:
    with asyncrl.connect_blocking(address, secret=secret) as client:
        client.store.set("other user", True)
except asyncrl.Disconnected as error:
    print(error)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("scheme", ["tcp", "ipc"])
@pytest.mark.parametrize("options", [{}, {"insecure": True}, {"secret": "shared"}], ids=str)
async def test_another_user_needs_the_secret_or_an_insecure_server(scheme, options):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        address = "tcp://127.0.0.1:0" if scheme == "tcp" else f"ipc://{folder}/server"
        async with asyncrl.Server(address, **options) as server, asyncrl.connect(server) as client:
            for path in [folder, *(f"{folder}/{name}" for name in os.listdir(folder))]:
                os.chmod(path, 0o777)
            program = sys.executable, "-c", OTHER_USER, server.address, options.get("secret", "")
            child = await asyncio.create_subprocess_exec(*program, stdout=asyncio.subprocess.PIPE)
            said, _ = await child.communicate()
            assert await client.store.get("own user")
            assert await client.store.get("other user", False) == bool(options)
    assert (b"admits only the user that runs it" in said) == (not options)


SUBSCRIBER = """
import os, sys, zmq
os.setuid(int(sys.argv[2]))
news = zmq.Context().socket(zmq.SUB)
events = news.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
news.connect(sys.argv[1])
print(int.from_bytes(events.recv()[:2], sys.byteorder) == zmq.EVENT_HANDSHAKE_SUCCEEDED, flush=True)
os._exit(0)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize(("user", "hears"), [(0, b"True\n"), (65534, b"False\n")])
async def test_another_user_hears_no_announcements(user, hears):
    async with asyncrl.Server("tcp://127.0.0.1:0") as server:

        def subscribe():
            with WireClient(server.address) as wire:
                program = sys.executable, "-c", SUBSCRIBER, wire.welcome["broadcast"], str(user)
                return subprocess.check_output(program)

        assert await asyncio.to_thread(subscribe) == hears


@pytest.mark.parametrize(
    ("listens", "dials"),
    [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")],
)
def test_a_peer_is_ours_only_while_it_has_its_socket_open(listens, dials):
    family = socket.AF_INET6 if ":" in listens else socket.AF_INET
    try:
        listening = socket.create_server((listens, 0), family=family)
        peer = socket.create_connection((dials, listening.getsockname()[1]))
    except OSError:
        pytest.skip("this machine has no IPv6")
    with listening, listening.accept()[0] as accepted:
        assert is_our_user(accepted)
        peer.close()
        assert not is_our_user(accepted)
