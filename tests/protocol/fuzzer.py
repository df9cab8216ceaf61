"""Sends mutated messages to a server, and checks what comes back.

A *trial* is one example with its mutations. If its frames are still requests, by this module's own
reading of docs/protocol.md, it shares a session with others, and each request must be answered or
have a reason to wait. Any other trial may cost its connection, so it gets one of its own. Once a
session has ended, the server must hold nothing for it.
"""

import collections
import contextlib
import itertools
import re
import time
from typing import NamedTuple

import msgpack
import zmq
from mutations import as_bytes
from valid_messages import floats
from wire_client import CALL, TUPLE, WireClient

_TRIALS_IN_A_SESSION = 48
_PATIENCE_SECONDS = 60
_REPLIES = "result", "answer", "failure"
_ENDS = "closing", "stranger"
_NO_REQUESTS = {"hello", "ping", "alive", "bundle", "start", "piece", "more", "session.leave"}
_NO_REQUESTS |= {"welcome", "pong", "catalog", "shared", *_REPLIES, *_ENDS}
_OWN_IDS = 3**30  # No mutation comes near them.
_UNFORESEEN = re.compile(r"\w+\.\w+ on .* raised ")
"""How the server words an exception of its own code."""


def _tasks(stats):
    return sum(jobs["waiting"] + jobs["leased"] for jobs in stats["jobs"].values())


_REASONS_TO_WAIT = {
    ("queue.put", "queue.reserve"): lambda stats: stats["queues"]["q"]["waiting_puts"],
    ("queue.get", "queue.take"): lambda stats: stats["queues"]["q"]["waiting_gets"],
    ("replay.sample",): lambda stats: stats["replays"]["r"]["waiting_samples"],
    ("jobs.submit",): _tasks,
    ("jobs.watch",): lambda stats: float("inf") if _tasks(stats) else 0,
    ("store.wait",): lambda stats: float("inf"),  # The value that it wants may never come.
}
"""How many requests of these kinds may be unanswered, given what the server says is waiting."""


class Trial(NamedTuple):
    name: str
    before: list
    messages: list

    @classmethod
    def of(cls, name, example):
        def frames(message):
            return (
                [as_bytes(frame) for frame in message]
                if type(message) is list and message
                else [as_bytes(message)]
            )

        return cls(name, [*map(frames, example.before)], [*map(frames, example.messages)])


class Request(NamedTuple):
    kind: str
    id: int
    acks: list


def requests_in(messages):
    """Raises ValueError, TypeError or LookupError unless each is well framed, and has requests."""
    found = []
    remaining = iter(messages)
    for head, *body in remaining:
        if head[:1] == b"\1" and len(head) >= CALL.size:
            *_, number, _, _, acks, defined = CALL.unpack_from(head)
            _require(not body and CALL.size + 8 * acks + defined <= len(head))
            found.append(
                Request("model.infer", number, memoryview(head)[CALL.size :][: 8 * acks].cast("Q"))
            )
        elif head == _header("bundle"):
            (bundled,) = map(msgpack.unpackb, body)
            _require(type(bundled) is list and all(type(one) is list for one in bundled))
            _require(all(type(frame) is bytes for one in bundled for frame in one))
            _require(not any(one[0] in (_header("bundle"), _header("start")) for one in bundled))
            found += requests_in(bundled)
        elif head == _header("start"):
            piece, *chunks = next(remaining, [])
            _require(piece == _header("piece") and all(chunks))
            _require(body == [msgpack.packb([*map(len, chunks)])])
            found += requests_in([chunks])
        else:
            kind, number, name, acks = header = msgpack.unpackb(head)
            _require([*map(type, (header, *header))] == [list, str, int, str, list])
            _require(all(type(ack) is int for ack in acks) and number >= 0)
            _require(kind not in _NO_REQUESTS and max(len(kind), len(name)) <= 1000)
            found.append(Request(kind, number, acks))
    return found


def _header(kind):
    return msgpack.packb([kind, 0, "", []])


def _require(condition):
    if not condition:
        raise ValueError


class Fuzzer:
    def __init__(self, address, memory):
        """`memory` is the descriptor that each session shares."""
        self.outcomes = collections.Counter()
        """Of the mutated requests, by kind and outcome."""
        self.alone = 0
        self._address = address
        self._memory = memory
        self._ids = itertools.count(_OWN_IDS)

    def run(self, trials):
        together = []
        for trial in trials:
            try:
                together.append((trial, requests_in(trial.messages)))
            except (ValueError, TypeError, LookupError):
                with _blaming([trial]):
                    self._run_alone(trial)
        for start in range(0, len(together), _TRIALS_IN_A_SESSION):
            group = together[start : start + _TRIALS_IN_A_SESSION]
            with _blaming([trial for trial, _ in group]):
                self._run_together(group)
        with _blaming(trials[-1:]), self._connect() as wire:
            self._check_nothing_is_held(wire)
            self._leave(wire)

    def _run_together(self, group):
        self._owed = {}
        """The kind of each request that has no reply, by its id."""
        self._mutated = set()
        with self._connect() as wire:
            wire.share(self._memory)
            self._check_nothing_is_held(wire)
            self._start_afresh(wire)
            for trial, requests in group:
                for request in [*requests_in(trial.before), *requests]:
                    for ack in request.acks:
                        self._owed.pop(ack, None)
                    self._owed.setdefault(request.id, request.kind)
                self._mutated.update(request.id for request in requests)
                for frames in trial.before + trial.messages:
                    wire.socket.send_multipart(frames)
            self._wait_for_replies(wire)
            self._cancel_the_rest(wire)
            self._leave(wire)

    def _wait_for_replies(self, wire):
        """Until the server's own figures explain each request that has none."""
        may_wait = set(itertools.chain(*_REASONS_TO_WAIT))
        while not may_wait.issuperset(self._owed.values()):
            self._take_reply(wire)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._owed:
            stats = self._ask(wire, "server.stats", "", None)
            owed = collections.Counter(self._owed.values())
            reasons = _REASONS_TO_WAIT.items()
            if all(sum(owed[kind] for kind in kinds) <= most(stats) for kinds, most in reasons):
                return
            assert time.monotonic() < deadline, f"{self._owed} wait for no reason: {stats}"

    def _cancel_the_rest(self, wire):
        for number, kind in self._owed.items():
            self.outcomes[kind, "waited"] += number in self._mutated
            self._mutated.discard(number)
            wire.send("session.cancel", next(self._ids), "", number)
        while self._owed:
            self._take_reply(wire)

    def _take_reply(self, wire):
        outcome, number, body, _ = wire.receive(*_REPLIES, *_ENDS)
        assert outcome in _REPLIES, f"well-framed requests got {outcome}: {body}"
        _check_foreseen(outcome, body)
        kind = self._owed.pop(number, None)
        if kind and number in self._mutated:
            self.outcomes[kind, "failed" if outcome == "failure" else "served"] += 1
        return outcome, number, body

    def _ask(self, wire, kind, name, body):
        wire.send(kind, number := next(self._ids), name, body)
        while True:
            outcome, answered, result = self._take_reply(wire)
            if answered == number:
                assert outcome == "result", result
                return result

    def _check_nothing_is_held(self, wire):
        # The version before an uncommitted publish is kept for checkpoints, until the next one.
        wire.ask("model.publish", "f", {"factor": floats(3)})
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:  # A batch or a checkpoint that is under way holds its version a little longer.
            stats = self._stats = wire.ask("server.stats", "", None)
            queue, key = stats["queues"]["q"], stats["keys"]["f"]
            held = [queue["reserved"], queue["held"], len(key["versions"]) - 1, _tasks(stats)]
            held.append(stats["keys"]["sum"]["past_bytes"])
            waiting = [queue["waiting_puts"], queue["waiting_gets"], key["waiting_rows"]]
            if not any([*held, *waiting, stats["replays"]["r"]["waiting_samples"]]):
                return
            assert time.monotonic() < deadline, f"a session that has ended holds on: {stats}"

    def _start_afresh(self, wire):
        """Or a full queue, say, would keep the mutations from the code behind it."""
        size = self._stats["queues"]["q"]["size"]
        wire.send("queue.resize", next(self._ids), "q", max(size, 64))
        wire.send("queue.get", taken := next(self._ids), "q", size)
        wire.send("session.confirm", next(self._ids), "", taken)
        wire.send("store.update", next(self._ids), "", {"n": 0})
        self._ask(wire, "function.call", "empty the replay", [TUPLE, [TUPLE], {}])

    def _run_alone(self, trial):
        self.alone += 1
        with self._connect() as wire:
            first = wire.socket
            if trial.name in ("hello", "alive"):  # These come from a socket without a session.
                wire.socket = wire.open(zmq.DEALER, self._address)
            for frames in trial.before + trial.messages:
                wire.socket.send_multipart(frames)
            ending = self._leave(wire)
            if wire.socket is first and ending == "stranger":
                return
        with self._connect(session=wire.session, attempt=2) as wire:
            self._leave(wire)

    def _connect(self, **hello):
        return WireClient(self._address, seconds=_PATIENCE_SECONDS, **hello)

    def _leave(self, wire):
        """Returns "closing" if the server had refused the connection, whose session then lives."""
        wire.send("session.leave", 0, "", None)
        while True:
            outcome, _, body, _ = wire.receive("failure", *_ENDS)
            _check_foreseen(outcome, body)
            if outcome in _ENDS:
                return outcome


def _check_foreseen(outcome, body):
    assert not (outcome == "failure" and _UNFORESEEN.match(body[2])), body[2]


@contextlib.contextmanager
def _blaming(trials):
    try:
        yield
    except (AssertionError, zmq.Again) as error:
        error.add_note("\n".join(f"after {one.name}: {one.messages!r:.400}" for one in trials))
        raise
