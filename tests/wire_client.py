"""A client written from docs/protocol.md, with only pyzmq and msgpack."""

import hashlib
import itertools
import socket as sockets
import struct
import uuid

import msgpack
import zmq
from zmq.utils import z85

TUPLE, ARRAY = msgpack.ExtType(1, b""), msgpack.ExtType(2, b"")
WHOLE, APART, SHARED = 1, 2, 4
CALL, PART = struct.Struct("<BBBxIQqqII"), struct.Struct("<B?BxIQqIQ")


def route(key, *arguments, stacks=True, method="forward", options=b""):
    """The definition for calls with these trees as their positional arguments."""
    layout = [stacks, ["tuple", [["tuple", arguments], ["dict", [], []]]]]
    return msgpack.packb([key, method, options, msgpack.packb(layout)])


def call_frame(number, slot, definition, count, rows, flags=0, pin=-1, acks=()):
    header = CALL.pack(1, flags, slot, count, number, 0, pin, len(acks), len(definition))
    return header + struct.pack(f"<{len(acks)}Q", *acks) + definition + rows


def array(dtype, shape, data):
    return [ARRAY, dtype, shape, data]


def secure(socket, secret):
    both = hashlib.pbkdf2_hmac("sha256", secret.encode(), b"asyncrl", 50_000, 64)
    server, client = z85.encode(both[:32]), z85.encode(both[32:])
    socket.curve_serverkey = zmq.curve_public(server)
    socket.curve_secretkey, socket.curve_publickey = client, zmq.curve_public(client)


class WireClient:
    def __init__(self, address, secret=None, session=None, attempt=1, waiting=(), seconds=20):
        self._seconds = seconds
        self.session, self._ids, self._arrived = session or uuid.uuid4().hex, itertools.count(1), []
        self._inbox, self._secret, self._sockets, self._layouts = [], secret, [], {}
        self.socket = self.open(zmq.DEALER, address)
        hello = {"protocol": 3, "channel": "calls", "attempt": attempt, "waiting": list(waiting)}
        self.send("hello", 0, self.session, hello)
        self.welcome = self.receive("welcome")[2]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for socket in self._sockets:
            socket.close(0)

    def open(self, kind, address):
        self._sockets.append(socket := zmq.Context.instance().socket(kind))
        socket.rcvtimeo = 1000 * self._seconds
        if self._secret:
            secure(socket, self._secret)
        socket.connect(address)
        return socket

    def send(self, kind, number, name, body, *arrays):
        received, self._arrived = self._arrived, []
        header = msgpack.packb([kind, number, name, received])
        self.socket.send_multipart([header, msgpack.packb(body), *arrays])

    def receive(self, *kinds):
        """The next message of one of these kinds: its kind, id, body and array frames."""
        while True:
            frames = self._inbox.pop(0) if self._inbox else self.socket.recv_multipart()
            if frames[0][0] == 2:
                number, parts = self._read_answer(frames[0])
                if "answer" in kinds:
                    return "answer", number, parts, []
                continue
            kind, number, _, _ = msgpack.unpackb(frames[0])
            if kind == "bundle":
                self._inbox = msgpack.unpackb(frames[1])
            elif kind in kinds:
                return kind, number, msgpack.unpackb(frames[1], strict_map_key=False), frames[2:]

    def ask(self, kind, name, body, *arrays):
        self.send(kind, number := next(self._ids), name, body, *arrays)
        return self._reply_to(number)

    def call(self, slot, definition, count, rows, **fields):
        """Each part of the answer, as (rows, version, layout or None if they failed, payload)."""
        number, acks, self._arrived = next(self._ids), self._arrived, []
        self.socket.send(call_frame(number, slot, definition, count, rows, acks=acks, **fields))
        return self._reply_to(number)

    def share(self, descriptor, label=None):
        """Returns once the server has taken the memory or refused it."""
        with sockets.socket(sockets.AF_UNIX, sockets.SOCK_SEQPACKET) as door:
            door.settimeout(20)
            door.connect(f"\0asyncrl-{self.welcome['door']}")
            sockets.send_fds(door, [label or f"calls/{self.session}".encode()], [descriptor])
            door.recv(1)

    def _read_answer(self, frame):
        parts = []
        while frame:
            _, failed, slot, rows, number, version, defined, size = PART.unpack_from(frame)
            definition, frame = frame[PART.size :][:defined], frame[PART.size + defined :]
            if definition:
                self._layouts[slot] = msgpack.unpackb(definition)
            parts.append((rows, version, None if failed else self._layouts[slot], frame[:size]))
            frame = frame[size:]
        return number, parts

    def _reply_to(self, number):
        self.last_id = number
        outcome, answered, result, self.arrays = self.receive("result", "answer", "failure")
        assert answered == number
        self._arrived.append(number)
        if outcome == "failure":
            raise RuntimeError(*result[1:])
        return result
