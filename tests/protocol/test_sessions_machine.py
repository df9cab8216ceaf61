"""The client's session against the server's, over connections that the test delays and breaks."""

import functools
import itertools
import random
from collections import Counter, deque

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from asyncrl import Disconnected, Limits, SessionLost
from asyncrl.nests.codec import encode
from asyncrl.nests.layouts import Leaf
from asyncrl.nests.plans import stacked_plan
from asyncrl.protocol import routes, stream
from asyncrl.protocol.client_session import ClientSession, State
from asyncrl.protocol.frames import Part
from asyncrl.protocol.messages import Channel, Op
from asyncrl.protocol.pending import Pending, PendingRows
from asyncrl.protocol.reception import Reception

PIECE = 1000
TIMEOUT = 8
SIZES, WIDTHS = [0, 300, 4 * PIECE], [1, 2, 3, 2 * PIECE]
WRITES = [Op.STORE_UPDATE, Op.STORE_INCREMENT, Op.QUEUE_PUT]


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(stream, "PIECE_BYTES", PIECE)
    monkeypatch.setattr(stream, "_BUNDLE_BYTES", 200)
    monkeypatch.setattr(routes, "SLOTS", 3)


class Wire:
    """One connection. As with TCP, once a message is lost, so are all that follow it."""

    def __init__(self):
        self.up, self.down = deque(), deque()
        self.losing = set()
        self.linked = self.hung_up = False

    def carry(self, direction, frames):
        if direction not in self.losing:
            getattr(self, direction).append([bytes(frame) for frame in frames])
        return not self.hung_up

    def lose(self, direction):
        self.losing.add(direction)
        getattr(self, direction).clear()


class World:
    """The client's `Link` and the server's `Host`. Work on the server ends when the test says."""

    def __init__(self):
        self.wires, self.deferred, self.working = [], deque(), []
        self.applied, self.holds = [], Counter()
        self.pendings, self.outcomes, self.cancelled = [], {}, set()
        self.may_fail = set()
        """The kinds of error that what has happened so far would excuse."""
        self.now = 0
        self.start_server(12_000)
        self.client = ClientSession(self, "client", Channel.CALLS, "the server", TIMEOUT)
        self.client.open()

    def start_server(self, credit):
        self.server = Reception(self, Limits(credit_bytes=credit), 30)
        self.working, self.holds = [], Counter()

    # The link and the host

    def dial(self):
        self.wires.append(Wire())
        return functools.partial(self.wires[-1].carry, "up")

    def hang_up(self):
        self.wires[-1].hung_up = True

    def defer(self, function):
        self.deferred.append(function)

    def changed(self):
        pass

    def settled(self):
        pass

    def send(self, wire, frames):
        return wire.carry("down", frames)

    def admits(self, wire, hello):
        return True

    def introduce(self, wire):
        return {"broadcast": "", "catalog": {}, "door": None, "identity": ""}

    def evict(self, client, cause):
        raise AssertionError(cause)

    def always_admitted(self, name):
        return 1

    def run(self, record, request):
        number, padding = request.body
        if record.lane[0] == Op.QUEUE_GET:
            holds = self.holds
            holds[number] += 1
            request.hold(lambda _: holds.subtract([number]))
        else:
            self.applied.append((record.lane, number))
        self.work(record, lambda: request.session.reply(record, (number, padding)))

    def infer(self, call):
        part = Part(call.rows, 0, call.route.plan, bytes(call.chunks[0]))
        self.work(call, lambda: call.session.answer(call, [part]))

    def work(self, record, finish):
        working = self.working
        working.append(finish)
        record.stop = lambda _: working.remove(finish)

    # What the client's code does

    def ask(self, op, size):
        number = len(self.pendings)
        self.submit(Pending(op, "name", encode((number, bytes(size))), None), (number, bytes(size)))

    def call(self, width):
        row = np.full(width, len(self.pendings), np.int16)
        route = routes.route_for("key", "forward", b"", stacked_plan(Leaf(row.shape, row.dtype)))
        self.submit(PendingRows(route, None, 1, 0, row.tobytes()), row.tolist())

    def submit(self, pending, expected):
        def done(result, error):
            assert pending not in self.outcomes
            assert pending not in self.cancelled
            self.outcomes[pending] = error
            if error:
                assert type(error) in self.may_fail, error
                assert type(error) is Disconnected or pending.lane[0] in WRITES
            elif isinstance(pending, PendingRows):
                (row,) = result[0].plan.read(result[0].payload, 1)
                assert row.tolist() == expected
            else:
                assert result == expected
                if pending.lane[0] == Op.QUEUE_GET:
                    self.client.requests.settle(Op.CONFIRM, pending)

        pending.done = done
        self.pendings.append(pending)
        self.client.requests.submit(pending)

    def waiting(self):
        return [p for p in self.pendings if p not in self.outcomes and p not in self.cancelled]

    # The network

    def flush(self):
        while self.deferred:
            self.deferred.popleft()()

    def deliver_up(self, wire, count):
        for _ in range(min(count, len(wire.up))):
            self.server.receive(wire, wire.up.popleft())

    def deliver_down(self, count):
        wire = self.wires[-1]
        if not wire.linked:
            wire.linked = True
            self.client.linked()
        while count and wire.down and not wire.hung_up:
            self.client.receive(wire.down.popleft())
            count -= 1

    def exchange(self):
        """One round trip."""
        self.flush()
        self.deliver_up(self.wires[-1], 99)
        self.flush()
        self.deliver_down(99)

    def tick(self):
        self.now += 1
        self.client.tick(self.now)

    def finish_work(self):
        while self.working:
            self.working.pop(0)()

    def come_to_rest(self):
        """The network is sound from now on, and the server finishes what it is given."""
        if self.wires[-1].losing:
            self.client.redial()
        for _ in range(3000):
            self.exchange()
            self.finish_work()
            wire = self.wires[-1]
            if wire.linked and not (wire.up or wire.down or self.deferred):
                self.tick()  # Its ping carries the last acks, or finds that the session has gone.
                self.exchange()
                if self.client.state is State.OPEN and not (self.client.requests.sent or wire.up):
                    break

    def check(self):
        assert self.waiting() == []
        requests = self.client.requests
        assert (requests.sent, requests.credit.used, requests.unsettled) == ({}, {}, 0)
        session = self.server.clients["client"]["calls"]
        assert (session.records, session.credit.used, session._unread_bytes) == ({}, {}, 0)
        assert self.holds.total() == 0

        for service in ("store", "queue"):
            numbers = [number for (op, _), number in self.applied if op.startswith(service)]
            assert all(a < b for a, b in itertools.pairwise(numbers)), "twice, or out of order"
        assert not self.working
        applied = {number for _, number in self.applied}
        for number, pending in enumerate(self.pendings):
            if pending.lane[0] in WRITES and self.outcomes.get(pending, "cancelled") is None:
                assert number in applied


class Sessions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world = World()
        self.world.come_to_rest()

    @rule(
        op=st.sampled_from([*WRITES, Op.QUEUE_GET]),
        sizes=st.lists(st.sampled_from(SIZES), min_size=1, max_size=3),
    )
    def ask(self, op, sizes):
        for size in sizes:
            self.world.ask(op, size)

    @rule(widths=st.lists(st.sampled_from(WIDTHS), min_size=1, max_size=4))
    def call(self, widths):
        for width in widths:
            self.world.call(width)

    @rule(which=st.integers(0, 9))
    def cancel(self, which):
        if waiting := self.world.waiting():
            self.world.cancelled.add(pending := waiting[which % len(waiting)])
            self.world.client.requests.cancel(pending)

    @rule(rounds=st.integers(1, 6))
    def exchange(self, rounds):
        for _ in range(rounds):
            self.world.exchange()

    @rule(age=st.sampled_from([1, 1, 2, 3]), count=st.integers(1, 4))
    def deliver_to_the_server(self, age, count):
        """What was sent on an old connection may come late."""
        self.world.flush()
        self.world.deliver_up(self.world.wires[-age:][0], count)

    @rule(count=st.integers(1, 4))
    def deliver_to_the_client(self, count):
        self.world.deliver_down(count)

    @rule(which=st.integers(0, 9))
    def finish(self, which):
        if working := self.world.working:
            working.pop(which % len(working))()

    @rule(direction=st.sampled_from(["up", "down"]))
    def lose_messages(self, direction):
        self.world.wires[-1].lose(direction)

    @rule(rounds=st.integers(0, 2), welcome_is_lost=st.booleans())
    def reconnect(self, rounds, welcome_is_lost):
        self.world.client.redial()
        if welcome_is_lost:
            self.world.wires[-1].lose("down")
        self.exchange(rounds)

    @rule(seconds=st.sampled_from([1, 1, TIMEOUT + 1]))
    def time_passes(self, seconds):
        for _ in range(seconds):
            if self.world.now >= TIMEOUT - 1:
                self.world.may_fail.add(Disconnected)
            self.world.tick()

    @rule()
    def expire_the_session(self):
        self.world.may_fail.add(SessionLost)
        self.world.server.end_client("client")

    @rule(credit=st.sampled_from([1, 6000, 50_000]))
    def restart_the_server(self, credit):
        self.world.may_fail.add(SessionLost)
        for wire in self.world.wires:
            wire.lose("up")
            wire.lose("down")
        self.world.start_server(credit)

    @rule(seed=st.integers(0, 1 << 16))
    def work_through_breaks(self, seed):
        """Left to itself, Hypothesis seldom breaks a connection while much is under way."""
        dice = random.Random(seed)
        steps = {
            lambda: self.ask(dice.choice([*WRITES, Op.QUEUE_GET]), dice.choices(SIZES, k=2)): 4,
            lambda: self.call(dice.choices(WIDTHS, k=2)): 2,
            lambda: self.cancel(dice.randrange(10)): 2,
            lambda: self.exchange(dice.randint(1, 3)): 6,
            lambda: self.deliver_to_the_server(dice.randint(1, 3), dice.randint(1, 4)): 2,
            lambda: self.deliver_to_the_client(dice.randint(1, 4)): 2,
            lambda: self.finish(dice.randrange(10)): 5,
            lambda: self.reconnect(dice.randint(0, 2), dice.random() < 0.1): 2,
            lambda: self.time_passes(1): 3,
        }
        for step in dice.choices(list(steps), list(steps.values()), k=60):
            step()

    def teardown(self):
        self.world.come_to_rest()
        self.world.check()


def test_writes_apply_once_and_in_order_calls_end_and_credit_comes_back():
    run_state_machine_as_test(Sessions, settings=settings(max_examples=150, stateful_step_count=25))


def connected():
    world = World()
    world.start_server(50_000)
    world.come_to_rest()
    return world


def test_an_ack_never_overtakes_the_resent_write_that_it_is_for():
    world = connected()
    world.ask(Op.QUEUE_PUT, 9 * PIECE)
    world.ask(Op.STORE_INCREMENT, 0)
    while len(world.working) < 2:
        world.exchange()
    world.client.redial()
    world.exchange()
    world.exchange()  # Both are sent again, and the small one waits behind the pieces.
    world.working.pop()()
    world.exchange()
    world.tick()
    world.come_to_rest()
    world.check()


def test_a_lost_welcome_does_not_make_a_new_session_pass_for_the_old():
    world = connected()
    world.ask(Op.STORE_INCREMENT, 0)
    world.exchange()
    world.may_fail.add(SessionLost)
    world.server.end_client("client")
    world.client.redial()
    world.wires[-1].lose("down")
    world.exchange()
    world.exchange()
    world.come_to_rest()
    world.check()
    assert [type(error) for error in world.outcomes.values()] == [SessionLost]


def test_a_hello_that_comes_late_does_not_undo_a_newer_one():
    world = connected()
    world.client.redial()
    world.deliver_down(0)
    late = world.wires[-1]
    world.client.redial()
    world.ask(Op.STORE_INCREMENT, 0)
    while not world.working:
        world.exchange()
    world.deliver_up(late, 1)
    world.come_to_rest()
    world.check()
