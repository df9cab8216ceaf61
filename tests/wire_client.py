"""A client written from docs/protocol.md, with only pyzmq and msgpack."""

import hashlib
import itertools
import uuid

import msgpack
import zmq
from zmq.utils import z85

TUPLE, ARRAY = msgpack.ExtType(1, b""), msgpack.ExtType(2, b"")


def array(dtype, shape, data):
    return [ARRAY, dtype, shape, data]


def secure(socket, secret):
    both = hashlib.pbkdf2_hmac("sha256", secret.encode(), b"asyncrl", 50_000, 64)
    server, client = z85.encode(both[:32]), z85.encode(both[32:])
    socket.curve_serverkey = zmq.curve_public(server)
    socket.curve_secretkey, socket.curve_publickey = client, zmq.curve_public(client)


class WireClient:
    def __init__(self, address, secret=None, session=None, attempt=1, waiting=()):
        self.session, self._ids, self._arrived = session or uuid.uuid4().hex, itertools.count(1), []
        self._inbox, self._secret, self._sockets = [], secret, []
        self.socket = self.open(zmq.DEALER, address)
        hello = {"protocol": 1, "attempt": attempt, "waiting": list(waiting)}
        self.send("hello", 0, self.session, hello)
        self.welcome = self.receive("welcome")[2]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for socket in self._sockets:
            socket.close(0)

    def open(self, kind, address):
        self._sockets.append(socket := zmq.Context.instance().socket(kind))
        socket.rcvtimeo = 20_000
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
            kind, number, _, _ = msgpack.unpackb(frames[0])
            if kind == "bundle":
                self._inbox = msgpack.unpackb(frames[1])
            elif kind in kinds:
                return kind, number, msgpack.unpackb(frames[1], strict_map_key=False), frames[2:]

    def ask(self, kind, name, body, *arrays):
        self.send(kind, number := next(self._ids), name, body, *arrays)
        self.last_id = number
        outcome, answered, result, self.arrays = self.receive("result", "failure")
        assert answered == number
        self._arrived.append(number)
        if outcome == "failure":
            raise RuntimeError(*result[1:])
        return result
