"""A DEALER on a plain socket, for a thread that sends one message and waits for the answer.

libzmq passes every message through a thread of its own, which costs such a caller a quarter of its
CPU time. This speaks the wire format itself: ZMTP 3.0 (https://rfc.zeromq.org/spec/23/), without
security. A client with a secret uses libzmq.
"""

import socket
import struct
import time

from asyncrl.nests.codec import Frames
from asyncrl.transport.addresses import Address

_GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
_READY = b"\x04\x1c\x05READY\x0bSocket-Type\x00\x00\x00\x06DEALER"
_MORE = 1
_LONG = 2
_COMMAND = 4
_LONG_HEADER = struct.Struct(">BQ")
_READ_BYTES = 64 << 10
_LONGEST_SECONDS = 1e6  # A socket's timeout cannot be infinite.


class PlainDealer:
    """It connects at the first send. `broken` is true once it cannot, or the connection is lost.

    `receive` waits for `receive_seconds` at most, and connecting or sending for `send_seconds`.
    """

    def __init__(self, address: Address, receive_seconds: float, send_seconds: float) -> None:
        self.broken = False
        self._address = address
        self._receive_seconds = receive_seconds
        self._send_seconds = min(send_seconds, _LONGEST_SECONDS)
        self._socket: socket.socket | None = None
        self._unread = bytearray()
        self._frames: Frames = []

    def send(self, frames: Frames) -> None:
        pieces: Frames = []
        for frame in frames:
            pieces += _LONG_HEADER.pack(_LONG | _MORE, len(frame)), frame
        pieces[-2] = _LONG_HEADER.pack(_LONG, len(frames[-1]))
        try:
            if not self.broken:
                (self._socket or self._connect()).sendall(b"".join(pieces))
        except OSError:
            self.broken = True

    def receive(self) -> Frames | None:
        """The next message, or None if there is none yet."""
        if self.broken or self._socket is None:
            time.sleep(self._receive_seconds)
            return None
        while not (self._unread and (message := self._next_message())):
            try:
                data = self._socket.recv(_READ_BYTES)
            except BlockingIOError:
                return None
            except OSError:
                data = b""
            if not data:
                self.broken = True
                return self.receive()  # It pauses, so that the caller does not redial in a spin.
            self._unread += data
        return message

    def close(self) -> None:
        self.broken = True
        if self._socket:
            self._socket.close()

    def _next_message(self) -> Frames | None:
        unread = self._unread
        while len(unread) >= 2:
            flags = unread[0]
            size = unread[1]
            start = 2
            if flags & _LONG:
                if len(unread) < (start := _LONG_HEADER.size):
                    break
                size = _LONG_HEADER.unpack_from(unread)[1]
            if len(unread) < start + size:
                break
            frame = memoryview(unread[start : start + size])
            del unread[: start + size]
            if not flags & _COMMAND:
                self._frames.append(frame)
                if not flags & _MORE:
                    message = self._frames
                    self._frames = []
                    return message
        return None

    def _connect(self) -> socket.socket:
        if self._address.scheme == "tcp":
            place = self._address.host, self._address.port
            opened = self._socket = socket.create_connection(place, self._send_seconds)
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        else:
            opened = self._socket = socket.socket(socket.AF_UNIX)
            opened.settimeout(self._send_seconds)
            opened.connect(self._address.host)
        # The system's own timeouts, since Python's cost a second system call for each operation.
        opened.settimeout(None)
        _set_timeout(opened, socket.SO_SNDTIMEO, self._send_seconds)
        _set_timeout(opened, socket.SO_RCVTIMEO, self._send_seconds)
        opened.sendall(_GREETING + _READY)
        # The server's greeting, and the start of its READY: it takes no message before that.
        first = opened.recv(len(_GREETING) + 1, socket.MSG_WAITALL)
        if first[12:16] != b"NULL" or len(first) <= len(_GREETING):
            raise ConnectionError
        self._unread += first[len(_GREETING) :]
        _set_timeout(opened, socket.SO_RCVTIMEO, self._receive_seconds)
        return opened


def _set_timeout(opened: socket.socket, option: int, seconds: float) -> None:
    microseconds = int(1e6 * seconds) + 1  # 0 would mean for ever.
    opened.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", *divmod(microseconds, 10**6)))
