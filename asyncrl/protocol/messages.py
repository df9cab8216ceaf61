"""The kinds of message. Each is a header frame, then an encoded nest; see docs/protocol.md."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple, TypedDict

import msgpack

from asyncrl.errors import RequestError
from asyncrl.nests.codec import Frame, unpack
from asyncrl.nests.nest import Nest
from asyncrl.protocol.limits import Limits

PROTOCOL_VERSION = 1
EVERY_METHOD = "*"
LONGEST_NAME = 1000
ENVELOPE_DEPTH = 4
"""Containers that a message wraps around the user's nests."""


class Notice(StrEnum):
    """Messages about the connection, and the two kinds of reply."""

    HELLO = "hello"
    WELCOME = "welcome"
    PING = "ping"
    PONG = "pong"
    ALIVE = "alive"
    STRANGER = "stranger"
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
    INFER = "model.infer"
    PUBLISH = "model.publish"
    WEIGHTS = "model.weights"
    VERSIONS = "model.versions"
    PIN = "model.pin"
    CALL = "function.call"
    QUEUE_PUT = "queue.put"
    QUEUE_GET = "queue.get"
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
        Op.PUBLISH,
        Op.CALL,
        Op.QUEUE_PUT,
        Op.STORE_UPDATE,
        Op.STORE_INCREMENT,
        Op.STORE_DELETE,
        Op.REPLAY_ADD,
        Op.REPLAY_PRIORITIZE,
    }
)
"""Requests that could apply twice if they were sent again in a new session."""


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
            kind, number, name, received = unpack(frame)
            texts = type(kind) is type(name) is str and len(kind) + len(name) <= 2 * LONGEST_NAME
            if texts and {type(number), *map(type, received)} == {int}:
                return cls(kind, number, name, received)
        except (ValueError, TypeError, LookupError):
            pass
        raise RequestError("the message's header is malformed")


class Entry(TypedDict):
    """What a client knows of a bound key."""

    max_batch: int
    min_batch: int
    collated: list[str]
    """Methods that take their calls one by one, not stacked. EVERY_METHOD stands for all."""
    replica: bool
    ready: bool


Catalog = dict[str, Entry | None]
"""The names that can be called. An exposed function's entry is None."""


class Form:
    """How a run of rows is written. Plain strings, which encode faster than an enum's."""

    STACKED = "stacked"
    LISTED = "listed"
    FAILED = "failed"


class Infer(NamedTuple):
    """The body of an INFER request."""

    method: str
    options: bytes
    """Unstacked keyword arguments, packed, so that equal ones compare equal."""
    version: int | None
    """A pinned version, or None for the newest."""
    floor: int
    """The newest version that the client has seen. A replica catches up with it first."""
    whole: bool
    """The rows are one call: they run on one version, and fail together."""
    apart: bool
    """The caller's last row failed, so this one should not share a batch."""
    form: str
    size: int
    rows: Nest
    """`(args, kwargs)` with a leading axis if stacked; a list of such pairs if listed."""


class Part(NamedTuple):
    """The outcome of consecutive rows. An INFER reply lists these in order."""

    size: int
    version: int
    form: str
    rows: Nest


def check_size(op: str, size: int, limits: Limits) -> None:
    name = "weights_bytes" if op in (Op.PUBLISH, Op.CHECKPOINT) else "message_bytes"
    if size > (limit := getattr(limits, name)):
        raise RequestError(f"a request of {size:,} bytes is over the limit {name} ({limit:,})")


def topic(service: str, name: str) -> bytes:
    """Subscriptions match by prefix. The length in front keeps `best` from hearing `best2`."""
    return msgpack.packb(f"{service}/{name}")


def read_topic(frame: Frame) -> tuple[str, str]:
    try:
        service, _, name = str(unpack(frame)).partition("/")
    except (ValueError, TypeError, LookupError, RecursionError):
        return "", ""
    return service, name
