"""A server's ZeroMQ sockets."""

import contextlib
import dataclasses
import hmac
import os
import socket
import stat
import uuid
from collections.abc import Callable
from typing import Any

import zmq

from asyncrl.concurrency.threads import in_thread
from asyncrl.errors import ConfigError
from asyncrl.nests.codec import Frames
from asyncrl.protocol.stream import PIECE_BYTES
from asyncrl.transport import peers
from asyncrl.transport.addresses import ABSTRACT, Address, host_to_bind, parse_address
from asyncrl.transport.secret import Keys
from asyncrl.transport.sockets import Socket, open_socket, public_key
from asyncrl.transport.watched import RouterSocket, Watched

_UNREAD_MESSAGES = 100_000  # more than credit lets a well-behaved client leave unread
_FLUSH_MILLISECONDS = 200


class SocketListener:
    """A server's two sockets at one address: ROUTER for requests, XPUB for announcements.

    `receive` gets each message with its link: this listener, and the peer's identity for `send`.
    Without `keys` it is for this process's user alone, unless it is `insecure`.
    """

    def __init__(
        self,
        address: Address,
        broadcast: Address | None,
        keys: Keys | None,
        receive: Callable[[Any, Frames], None],
        subscribed: Callable[[bytes], None],
        insecure: bool = False,
    ) -> None:
        self._is_for_our_user = not (keys or insecure) and peers.CAN_TELL
        # A context of its own, because only ending a context waits for the port to be free.
        self._context = zmq.Context()
        self._keys = keys
        self._authenticator = _Authenticator(self._context, keys) if keys else None
        self._paths: list[str] = []
        self._subscribed = subscribed
        try:
            router, self.address = self._bind(
                zmq.ROUTER,
                address,
                router_mandatory=1,
                sndhwm=_UNREAD_MESSAGES,
                rcvhwm=64,
                maxmsgsize=2 * PIECE_BYTES,
                backlog=4096,
            )
            publisher, self.broadcast = self._bind(
                zmq.XPUB,
                broadcast or self._default_broadcast(address),
                xpub_verbose=1,
                maxmsgsize=1 << 16,
                **({"ipc_filter_uid": os.geteuid()} if self._is_for_our_user else {}),
            )
        except BaseException:
            if self._authenticator:
                self._authenticator.close()
            self._context.destroy()
            self._unlink()
            raise
        self._router = RouterSocket(
            router, lambda identity, frames: receive((self, identity), frames)
        )
        self._publisher = Watched(publisher, self._on_subscription)
        self.send = self._router.send_to
        self.announce = self._publisher.send

    def admits(self, frames: Frames) -> bool:
        """Whether the sender of these frames may start a session."""
        if not self._is_for_our_user:
            return True
        with contextlib.suppress(OSError), _connection_of(frames) as connection:
            is_ours = peers.is_our_user(connection)
            # If the sender has left, its descriptor may be another's by now. ZeroMQ then learns
            # of the leaving here, so that the welcome fails, and no session starts.
            self._router.take_news()
            return is_ours
        return False

    async def close(self) -> None:
        self._router.close(_FLUSH_MILLISECONDS)
        self._publisher.close()
        self._unlink()
        if self._authenticator:
            self._authenticator.close()
        await in_thread("closing", self._context.term)

    def _default_broadcast(self, address: Address) -> Address:
        if address.scheme != "tcp":
            return parse_address(f"{address}.pub")
        if self._is_for_our_user:  # A subscriber sends no hello, so only ipc can tell its user.
            return Address("ipc", ABSTRACT + uuid.uuid4().hex)
        return dataclasses.replace(address, port=0)

    def _bind(self, kind: int, address: Address, **options: int) -> tuple[Socket, Address]:
        opened = open_socket(kind, self._context, **options)
        if self._keys:
            opened.curve_server = True
            opened.curve_secretkey = self._keys.server
        try:
            bindable = _bindable(address)
            opened.ipv6 = bindable.ipv6
            opened.bind(str(bindable))
        except (zmq.ZMQError, OSError) as error:
            opened.close()
            cause = error.strerror if isinstance(error, OSError) else os.strerror(error.errno or 0)
            raise ConfigError(f"cannot listen on {address}: {cause}; use another address") from None
        if address.scheme == "ipc":
            self._paths.append(address.host)
        if address.scheme == "tcp":
            port = int(opened.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
            address = dataclasses.replace(address, port=port)
        return opened, address

    def _unlink(self) -> None:
        while self._paths:
            with contextlib.suppress(OSError):
                os.unlink(self._paths.pop())

    def _on_subscription(self, frames: Frames) -> None:
        if frames[0][:1] == b"\x01":
            self._subscribed(bytes(frames[0][1:]))


def _connection_of(frames: Frames) -> socket.socket:
    """A second descriptor of the connection on which these frames have come."""
    frame: Any = memoryview(frames[0]).obj
    return socket.socket(fileno=os.dup(frame.get(zmq.SRCFD)))


class _Authenticator(Watched):
    """Answers ZeroMQ's question whether a client may come in. Without it, CURVE admits any key."""

    def __init__(self, context: zmq.Context[Socket], keys: Keys) -> None:
        self._admitted = public_key(keys.client)
        opened = context.socket(zmq.REP)
        opened.bind("inproc://zeromq.zap.01")
        super().__init__(opened, self._decide)

    def _decide(self, frames: Frames) -> None:
        # The frames of a ZAP request (https://rfc.zeromq.org/spec/27/).
        version, request, _domain, _address, _identity, mechanism, *credentials = map(bytes, frames)
        known = mechanism == b"CURVE" and hmac.compare_digest(credentials[-1], self._admitted)
        self.send([version, request, b"200" if known else b"400", b"", b"", b""])


def _bindable(address: Address) -> Address:
    if address.scheme == "tcp" and not address.ipv6:
        # ZeroMQ reads a name in a bind address as that of a network interface.
        return dataclasses.replace(address, host=host_to_bind(address))
    if address.scheme == "ipc" and os.path.lexists(address.host):
        # ZeroMQ would delete whatever is there, a live server's socket included.
        if not stat.S_ISSOCK(os.lstat(address.host).st_mode):
            raise OSError(0, "a file is in the way")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(address.host) == 0:
                raise OSError(0, "Address already in use")
    return address
