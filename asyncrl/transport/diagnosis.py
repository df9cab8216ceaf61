"""Finding out why a connection does not come up. ZeroMQ itself just keeps trying."""

import socket

import zmq
from zmq.utils.monitor import recv_monitor_message

from asyncrl.transport.addresses import Address, resolved
from asyncrl.transport.secret import VARIABLE, Keys
from asyncrl.transport.sockets import connect, open_client

_SECONDS = 1.0
_GREETING_START = b"\xff\0\0\0\0\0\0\0\x01\x7f\x03"  # ZMTP 3, up to the major version
_FAILED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_FAILED |= zmq.EVENT_HANDSHAKE_FAILED_AUTH


def secret_problem(address: Address, keys: Keys | None) -> str | None:
    """Say how the secrets disagree, or return None if that is not certain. This blocks.

    A peer that hangs up proves nothing, since a tunnel with no server behind it does so too.
    """
    mechanism = _mechanism(address)
    if mechanism == b"CURVE" and keys is None:
        return f"it needs a secret; set {VARIABLE}, or pass secret= or --secret-file"
    if mechanism == b"NULL" and keys is not None:
        return f"this client has a secret and the server has none; give it one, or unset {VARIABLE}"
    # Twice, and each time with the server still there: one that is stopping also hangs up.
    refusals = (_refuses(address, keys) and _mechanism(address) for _ in range(2))
    if mechanism == b"CURVE" and all(refusals):
        return "the secret is wrong; use the server's own"
    return None


def _mechanism(address: Address) -> bytes | None:
    """The kind of security that the server's greeting announces."""
    try:
        if address.scheme == "tcp":
            probe = socket.create_connection((address.host, address.port), _SECONDS)
        else:
            probe = socket.socket(socket.AF_UNIX)
        with probe, probe.makefile("rb") as greeting:
            probe.settimeout(_SECONDS)
            if address.scheme == "ipc":
                probe.connect(address.host)
            probe.sendall(_GREETING_START)
            return greeting.read(32)[12:].rstrip(b"\0")
    except OSError:
        return None


def _refuses(address: Address, keys: Keys | None) -> bool:
    with open_client(zmq.DEALER, keys) as dealer:
        with dealer.get_monitor_socket(_FAILED | zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            connect(dealer, resolved(address) or address)
            heard = monitor.poll(int(_SECONDS * 1000))
            refused = heard and recv_monitor_message(monitor)["event"] & _FAILED
            dealer.disable_monitor()
        return bool(refused)
