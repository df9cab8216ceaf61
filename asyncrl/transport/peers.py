"""Which user of this machine is at the other end of a connection. Only Linux can tell."""

import os
import re
import socket
import struct
import sys
from pathlib import Path

CAN_TELL = sys.platform == "linux"
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_READINGS = 3  # The kernel's table may skip a row if other sockets close while it is read.


def is_our_user(connected: socket.socket) -> bool:
    """False if the peer has closed its socket, since it then has no owner."""
    try:
        if connected.family != socket.AF_UNIX:
            return any(_owner_by_table(connected) == os.geteuid() for _ in range(_READINGS))
        found = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    except OSError:
        return False
    _, user, _ = _CREDENTIALS.unpack(found)
    return user == os.geteuid()


def _owner_by_table(connected: socket.socket) -> int | None:
    """Find the peer's socket among those of the machine. proc_net(5) describes the tables."""
    ends = connected.getpeername(), connected.getsockname()
    # An IPv6 socket, such as Java's, can reach an IPv4 address as ::ffff:ADDRESS.
    tables = {"tcp": "", "tcp6": "::ffff:"} if connected.family == socket.AF_INET else {"tcp6": ""}
    for table, prefix in tables.items():
        peer, own = (_as_listed(prefix + host, port) for host, port, *_ in ends)
        # The state 01 is ESTABLISHED. Three fields lie between it and the user.
        row = re.search(rf" {peer} {own} 01(?: +\S+){{3}} +(\d+)", _read(table))
        if row:
            return int(row[1])
    return None


def _as_listed(host: str, port: int) -> str:
    packed = socket.inet_pton(socket.AF_INET6 if ":" in host else socket.AF_INET, host)
    words = "".join(f"{word:08X}" for (word,) in struct.iter_unpack("I", packed))
    return f"{words}:{port:04X}"


def _read(table: str) -> str:
    path = Path("/proc/net", table)
    return path.read_text() if path.exists() else ""
