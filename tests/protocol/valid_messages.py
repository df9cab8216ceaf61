"""A valid example of each message, for the server of `fuzzed_server.py`."""

import struct
from typing import NamedTuple

from mutations import BIG_INTEGER, COMPLEX, NAMED, SCALAR, TEXTS, Call, Joined, Number, Packed
from wire_client import SHARED, TUPLE, WHOLE, array

SHARED_BYTES = 4096
PASTS = 8


class Example(NamedTuple):
    messages: list
    """What is mutated. Each is a list of frames."""
    before: list = ()
    """Valid messages that it needs first, such as the lease that it finishes."""


def floats(*values):
    return array("<f8", [len(values)], struct.pack(f"<{len(values)}d", *values))


def request(number, kind, name, body, *arrays, received=0):
    return [Packed([[kind, number, name, [received]]]), Packed([body]), *arrays]


def notice(kind, *frames, name=""):
    return [Packed([[kind, 0, name, []]]), *frames]


def call(number, key, arguments, rows, *, stacks=True, flags=0, options=b"", slot=1, pin=-1):
    """A call of two rows. Without `arguments`, it names a slot that has its route already."""
    layout = [stacks, ["tuple", [["tuple", arguments], ["dict", [], []]]]]
    definition = Packed([[key, "forward", options, Packed([layout])]]) if arguments else b""
    fields = (1, 1), (1, flags), (1, slot), (1, 0), (4, 2), (8, number), (8, 0), (8, pin)
    header = Joined(Number(*field) for field in fields)
    return [Call([header, Number(4, 0), Number(4, 0), Joined([Number(8, 0)]), definition, rows])]


ITEM = {"x": floats(1, 2), 3: [NAMED, "text", None]}
EVERY_LEAF = [
    [SCALAR, "<f4", bytes(4)],
    [TEXTS, [1], ["a"]],
    [BIG_INTEGER, b"\1"],
    [COMPLEX, 1.0, 2.0],
]
ROWS = {"x": floats(1, 2), "y": [TUPLE, array("|u1", [2, 2], b"abcd")]}
ROW = {"x": 1.0, "y": [TUPLE, array("|u1", [2], b"ab")]}
BUFFER = {
    "batches": [ROWS],
    "packed": [array("|u1", [1], b"\1")],
    "priorities": floats(1, 2, 3),
    "episodes": array("<i8", [1, 2], struct.pack("<2q", 0, 2)),
}
NUMBER = [["array", "<f8", []]]
NESTED = [["dict", [["tuple", [*NUMBER, None], "Pair left right"], ["list", []]], ["a", 1]]]
TEXT = [["array", "|u1", [2]], ["text", [2]]]
TEXT_ROW = [b"ab", ["one", b"two"]]
RAGGED = [["array", "|u1"], ["scalar", "<i2"], ["plain"], ["nest"]]
RAGGED_ROW = [[1, 3], b"abc", b"de", 1.5, Packed([[1, 2]])]
RUNS = Joined(Number(8, number) for number in (0, 8, SHARED_BYTES - 8, 8))
OPTIONS = Packed([{"a": 1}])


def _simple(kind, name, body, *arrays, after=()):
    """`body` may be a function of the request's id. Those of `after` have the ids before it."""

    def example(n):
        before = [request(n - len(after) + k, *one) for k, one in enumerate(after)]
        return Example(
            [request(n, kind, name, body(n) if callable(body) else body, *arrays)], before
        )

    return example


def _in_pieces(n):
    header, body = request(n + 2**40, "store.get", "", ["n"])  # an id whose length is fixed
    return Example([notice("start", Packed([[23, 3]])), notice("piece", header, body)])


def _with_an_id_used_before(kind, name, body, after=()):
    def example(n):
        first = _simple(kind, name, body, after=after)(n)
        return Example([request(n, kind, name, body, received=n)], [*first.before, *first.messages])

    return example


_PUT = "queue.put", "q", "item"
_ADD = "replay.add", "r", [TUPLE, "episode", ROWS, None]
_LEASED = [("jobs.submit", "j", [TUPLE, "task", 2, None]), ("jobs.lease", "j", None)]

_BESIDES_CALLS = {
    "session.cancel": _simple(
        "session.cancel", "", lambda n: n - 1, after=[("model.pin", "f", None)]
    ),
    "session.confirm": _simple(
        "session.confirm", "", lambda n: n - 1, after=[_PUT, ("queue.get", "q", 1)]
    ),
    "session.leave": _simple("session.leave", "", None, after=_LEASED),
    "server.describe": _simple("server.describe", "", None),
    "server.stats": _simple("server.stats", "", None),
    "server.checkpoint": _simple("server.checkpoint", "", [TUPLE, {"m": 1}, "name"]),
    "server.commit": _simple("server.commit", "", {"m": 1}),
    "function.call": _simple("function.call", "same", [TUPLE, [TUPLE, EVERY_LEAF], {"a": 1}]),
    "model.publish": _simple("model.publish", "f", {"factor": floats(3)}),
    "model.weights": _simple("model.weights", "f", None),
    "model.versions": _simple("model.versions", "f", None),
    "model.pin": _simple("model.pin", "echo", 0),
    "queue.put": _simple("queue.put", "q", ITEM),
    "queue.put, with a frame": _simple("queue.put", "q", array("<f8", [2], None), bytes(16)),
    "queue.get": _simple("queue.get", "q", 1, after=[_PUT]),
    "queue.get, again": _with_an_id_used_before("queue.get", "q", 1, after=[_PUT, _PUT]),
    "queue.take": _simple("queue.take", "q", 1, after=[_PUT]),
    "queue.reserve": _simple("queue.reserve", "q", None),
    "queue.fill": _simple(
        "queue.fill", "q", lambda n: [TUPLE, n - 1, "item"], after=[("queue.reserve", "q", None)]
    ),
    "queue.resize": _simple("queue.resize", "q", 60, after=[_PUT]),
    "store.get": _simple("store.get", "", ["n", "m"]),
    "store.update": _simple(
        "store.update", "", {"m": ITEM}, after=[("store.wait", "", [TUPLE, "m", {"equals": ITEM}])]
    ),
    "store.increment": _simple("store.increment", "", [TUPLE, "n", 1]),
    "store.delete": _simple("store.delete", "", "m"),
    "store.wait": _simple("store.wait", "", [TUPLE, "n", {"at_least": 0}]),
    "store.wait, equals": _simple(
        "store.wait", "", [TUPLE, "m", {"equals": ITEM}], after=[("store.update", "", {"m": ITEM})]
    ),
    "replay.add": _simple("replay.add", "r", [TUPLE, "item", ROW, 1.0]),
    "replay.add, many": _simple("replay.add", "r", [TUPLE, "many", ROWS, floats(1, 2)]),
    "replay.add, episode": _simple(*_ADD),
    "replay.add, buffer": _simple("replay.add", "r", [TUPLE, "buffer", BUFFER, None]),
    "replay.sample": _simple("replay.sample", "r", [TUPLE, 2, 0.4, [TUPLE, 1, 1], 1], after=[_ADD]),
    "replay.prioritize": _simple(
        "replay.prioritize", "r", [TUPLE, [0, 1], floats(1, 2)], after=[_ADD]
    ),
    "replay.size": _simple("replay.size", "r", None),
    "jobs.submit": lambda n: Example(
        [
            request(n, "jobs.submit", "j", [TUPLE, "task", 2, 100.0]),
            request(n + 1, "jobs.lease", "j", None),
            request(n + 2, "jobs.finish", "j", [TUPLE, n + 1, "result", None]),
        ]
    ),
    "jobs.lease": _simple("jobs.lease", "j", None, after=_LEASED[:1]),
    "jobs.lease, again": _with_an_id_used_before("jobs.lease", "j", None, after=_LEASED[:1] * 2),
    "jobs.finish": _simple(
        "jobs.finish", "j", lambda n: [TUPLE, n - 1, None, "it failed"], after=_LEASED
    ),
    "jobs.watch": lambda n: Example(
        [
            request(n, "jobs.watch", "j", n - 1),
            request(n + 1, "jobs.finish", "j", [TUPLE, n - 1, "result", None]),
        ],
        [request(n - 2, *_LEASED[0]), request(n - 1, *_LEASED[1])],
    ),
    "ping": _simple("ping", "", None),
    "alive": lambda n: Example([notice("alive", name="someone")]),
    "more": lambda n: Example([notice("more")]),
    "start": _in_pieces,
    # Only a server sends these.
    "welcome": _simple("welcome", "", {"epoch": "a", "resumed": False}),
    "catalog": _simple("catalog", "", {"f": None}),
    "result": _simple("result", "", 1),
    "failure": _simple("failure", "", [TUPLE, "RequestError", "text"]),
    "closing": _simple("closing", "", "a cause"),
    **{kind: _simple(kind, "", None) for kind in ("pong", "shared", "stranger")},
}


def _plain_call(n):
    return call(n, "f", NUMBER, bytes(16))


def _tickets(*numbers):
    return Joined(Number(8, number) for number in (len(numbers), *numbers))


def _call_with_pasts(n, *dropped):
    """Its rows get the tickets 2n and 2n + 1."""
    tickets = _tickets(0, 2 * n, 0, 2 * n + 1, *dropped)
    return call(n, "sum", NUMBER, Joined([tickets, bytes(16)]), flags=PASTS)


def _only(make):
    return lambda n: Example([make(n)])


_HELLO = {"protocol": 3, "channel": "bulk", "attempt": 1, "waiting": [1]}

EXAMPLES = _BESIDES_CALLS | {
    "hello": lambda n: Example([notice("hello", Packed([_HELLO]), name=f"client {n}")]),
    "model.infer": _only(_plain_call),
    "model.withdraw": lambda n: Example(
        [request(n, "model.withdraw", "f", [TUPLE, n - 1, [0]])], [_plain_call(n - 1)]
    ),
    "bundle": lambda n: Example(
        [notice("bundle", Packed([[request(n, "store.get", "", ["n"]), _plain_call(n + 1)]]))]
    ),
    "model.infer, nested": _only(
        lambda n: call(n, "echo", NESTED, bytes(16), flags=WHOLE, options=OPTIONS, pin=0)
    ),
    "model.infer, with pasts": _only(lambda n: _call_with_pasts(n, 2 * n - 16)),
    "model.drop": lambda n: Example(
        [request(n, "model.drop", "sum", _tickets(2 * n - 2))], [_call_with_pasts(n - 1)]
    ),
    "model.infer, text": _only(lambda n: call(n, "echo", TEXT, Packed([TEXT_ROW] * 2))),
    "model.infer, ragged": _only(
        lambda n: call(n, "each", RAGGED, Packed([RAGGED_ROW] * 2), stacks=False)
    ),
    "model.infer, shared": _only(lambda n: call(n, "echo", NUMBER, RUNS, flags=SHARED)),
    "model.infer, by slot": lambda n: Example(
        [call(n, "f", None, bytes(16), slot=2)], [call(n - 1, "f", NUMBER, bytes(16), slot=2)]
    ),
}
"""By name: a function of an id, which may also use the three on either side of it."""
