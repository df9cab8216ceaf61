"""The kinds of message besides model calls. Each is a header frame, then an encoded nest."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import msgpack

from asyncrl.errors import RequestError
from asyncrl.nests.codec import Frame, Frames, encode, unpack
from asyncrl.nests.nest import Nest
from asyncrl.nests.pieces import Encoded
from asyncrl.protocol.limits import MOST_OBJECTS, Limits

PROTOCOL_VERSION = 3
EVERY_METHOD = "*"
LONGEST_NAME = 1000
ENVELOPE_DEPTH = 4
"""How many containers a message wraps around the user's nests."""


class Channel(StrEnum):
    """A client's sockets to one server. Each has its own session, and keeps its own order."""

    CALLS = "calls"
    BULK = "bulk"
    DIRECT = "direct"
    """For the model calls that a blocking client makes in its caller's thread."""


class Notice(StrEnum):
    """Messages about the connection, and the two kinds of reply."""

    HELLO = "hello"
    WELCOME = "welcome"
    PING = "ping"
    PONG = "pong"
    ALIVE = "alive"
    """A client's heartbeat, from a socket that has no session."""
    SHARED = "shared"
    """The server has taken the client's shared memory."""
    STRANGER = "stranger"
    """This connection has no session, so the client must connect again."""
    CATALOG = "catalog"
    CLOSING = "closing"
    RESULT = "result"
    FAILURE = "failure"


class Op(StrEnum):
    """Requests. Each has an id, takes credit, and gets one reply. The prefix names the service."""

    CANCEL = "session.cancel"
    CONFIRM = "session.confirm"
    LEAVE = "session.leave"
    DESCRIBE = "server.describe"
    STATS = "server.stats"
    CHECKPOINT = "server.checkpoint"
    COMMIT = "server.commit"
    INFER = "model.infer"
    """The kind under which model calls take credit. They travel as `frames`, without a header."""
    WITHDRAW = "model.withdraw"
    DROP = "model.drop"
    PUBLISH = "model.publish"
    WEIGHTS = "model.weights"
    VERSIONS = "model.versions"
    PIN = "model.pin"
    CALL = "function.call"
    QUEUE_PUT = "queue.put"
    QUEUE_GET = "queue.get"
    QUEUE_RESERVE = "queue.reserve"
    QUEUE_FILL = "queue.fill"
    QUEUE_TAKE = "queue.take"
    QUEUE_RESIZE = "queue.resize"
    STORE_GET = "store.get"
    STORE_UPDATE = "store.update"
    STORE_INCREMENT = "store.increment"
    STORE_DELETE = "store.delete"
    STORE_WAIT = "store.wait"
    REPLAY_ADD = "replay.add"
    REPLAY_SAMPLE = "replay.sample"
    REPLAY_PRIORITIZE = "replay.prioritize"
    REPLAY_SIZE = "replay.size"
    JOBS_SUBMIT = "jobs.submit"
    JOBS_LEASE = "jobs.lease"
    JOBS_FINISH = "jobs.finish"
    JOBS_WATCH = "jobs.watch"


WRITES = frozenset(
    {
        Op.CHECKPOINT,
        Op.COMMIT,
        Op.PUBLISH,
        Op.CALL,
        Op.QUEUE_PUT,
        Op.QUEUE_FILL,
        Op.STORE_UPDATE,
        Op.STORE_INCREMENT,
        Op.STORE_DELETE,
        Op.REPLAY_ADD,
        Op.REPLAY_PRIORITIZE,
    }
)
"""Requests that could apply twice if they were sent again in a new session."""

WAITS = frozenset(
    {
        Op.INFER,
        Op.CALL,
        Op.QUEUE_PUT,
        Op.QUEUE_GET,
        Op.QUEUE_RESERVE,
        Op.QUEUE_TAKE,
        Op.STORE_WAIT,
        Op.REPLAY_ADD,
        Op.REPLAY_SAMPLE,
        Op.JOBS_SUBMIT,
        Op.JOBS_WATCH,
    }
)
"""Requests whose reply may have to wait for another request."""

ON_CALLS = frozenset({Op.INFER, Op.WITHDRAW, Op.DROP, Op.PIN, Op.VERSIONS, Op.DESCRIBE})
"""Requests that use the channel for calls. All others use the one for bulk data."""


_CARRY_WEIGHTS = frozenset({Op.PUBLISH, Op.CHECKPOINT, Op.COMMIT})


class Header(NamedTuple):
    kind: str
    id: int = 0
    name: str = ""
    received: Sequence[int] = ()
    """Ids whose replies have arrived. The server forgets them and returns their credit."""

    def pack(self) -> bytes:
        return msgpack.packb(self)

    @classmethod
    def unpack(cls, frame: Frame) -> "Header":
        try:
            kind, number, name, received = unpack(frame, MOST_OBJECTS)
            texts = type(kind) is type(name) is str and len(kind) + len(name) <= 2 * LONGEST_NAME
            if texts and {type(number), *map(type, received)} == {int} and number >= 0:
                return cls(kind, number, name, received)
        except (ValueError, TypeError, LookupError):
            pass
        raise RequestError("the message's header is malformed")


def encode_notice(notice: Notice, body: Nest = None, number: int = 0) -> Frames:
    """A server's message, as frames. They share the body's arrays, which must not change."""
    frames = body.frames if type(body) is Encoded else encode(body, copy=False)
    return [Header(notice, number).pack(), *frames]


def check_size(op: str, size: int, limits: Limits) -> None:
    """Refuse a request of `size` bytes, if that is over the limit for its kind."""
    name = "weights_bytes" if op in _CARRY_WEIGHTS else "message_bytes"
    if size > (limit := getattr(limits, name)):
        raise RequestError(f"a request of {size:,} bytes is over the limit {name} ({limit:,})")


def most_objects(op: str, limits: Limits) -> int:
    """A learner's state cannot be sent in parts, so the requests that carry it get more room."""
    return limits.objects * (16 if op in (Op.COMMIT, Op.CHECKPOINT) else 1)


def share_label(client: str, channel: str) -> bytes:
    """The label that is sent with shared memory, to say which session it belongs to."""
    return f"{channel}/{client}".encode()


def topic(service: str, name: str) -> bytes:
    """ZeroMQ matches by prefix. msgpack puts the length first, so `best` never matches `best2`."""
    return msgpack.packb(f"{service}/{name}")


def read_topic(frame: Frame) -> tuple[str, str]:
    try:
        service, _, name = str(unpack(frame)).partition("/")
    except (ValueError, TypeError, LookupError, RecursionError):
        return "", ""
    return service, name
