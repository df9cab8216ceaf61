"""Pasts on a real server, under any mix of calls, forks, drops, cancels and faults."""

import asyncio
import contextlib
from typing import NamedTuple

import numpy as np
import pytest
import sequences
from fakes import until
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from proxy import Proxy
from sequences import ENTRY_BYTES, FAILS, full_pass

import asyncrl
from asyncrl.server.inference import pasts

WINDOW = 5
PICKS = st.integers(0, 1000)
FATES = st.sampled_from(["answer", "answer", "answer", "fail", "cancel"])


class Episode(NamedTuple):
    past: asyncrl.Past | None = None
    steps: tuple = ()
    """Each step's input, and the factor of the version that it ran on."""
    names: tuple = ()
    """An object for each step, which its forks share."""
    is_lost: bool = False

    def after(self, x, answer, past, version):
        assert not self.is_lost
        steps = (*self.steps, (int(x), version + 1))
        assert answer == full_pass(steps, WINDOW)
        return Episode(past, steps, (*self.names, object()))


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.runner, self.exits = asyncio.Runner(), contextlib.AsyncExitStack()
        self.episodes, self.version = [], 0
        self.runner.run(self.start())

    async def start(self):
        enter = self.exits.enter_async_context
        self.server = await enter(asyncrl.Server("tcp://127.0.0.1:0"))
        self.server.bind(
            "m", sequences.torch_model(), history=sequences.history(WINDOW), max_batch=4
        )
        self.proxy = await enter(Proxy(self.server.address))
        self.client = await enter(asyncrl.connect(self.proxy.address))
        self.model = self.client.model("m").stamped

    def pick(self, number):
        return [*self.episodes, Episode()][number % (len(self.episodes) + 1)]

    @rule(
        calls=st.lists(st.tuples(PICKS, FATES), min_size=1, max_size=8),
        turns=st.integers(0, 12),
        meanwhile=st.sampled_from(["nothing", "nothing", "nothing", "cut", "publish"]),
    )
    def call_and_fork(self, calls, turns, meanwhile):
        async def step(episode, x):
            try:
                (answer, past), version = await self.model(x, past=episode.past)
            except asyncrl.SessionLost:
                assert episode.is_lost
            except asyncrl.RemoteError:
                assert x == FAILS
            else:
                self.episodes.append(episode.after(x, answer, past, version))

        async def main():
            steps = [step(self.pick(n), FAILS if fate == "fail" else n) for n, fate in calls]
            tasks = list(map(asyncio.create_task, steps))
            for _ in range(1 + turns):
                await asyncio.sleep(0)
            for task, (_, fate) in zip(tasks, calls, strict=True):
                if fate == "cancel":
                    task.cancel()
            if meanwhile == "cut":
                self.proxy.cut()
            elif meanwhile == "publish":
                self.version += 1
                await self.model.publish({"factor": np.array(self.version + 1)})
            await asyncio.wait(tasks)
            for task in tasks:
                task.cancelled() or task.result()

        self.runner.run(main())

    @rule(rows=st.integers(1, 4), steps=st.integers(1, 12), swap=PICKS)
    def go_on_in_step(self, rows, steps, swap):
        """The newest episodes move together, and at one step a row changes to another past."""

        async def main():
            self.episodes = [one for one in self.episodes if not one.is_lost]
            moving = [*[Episode()] * rows, *self.episodes][-rows:]
            del self.episodes[-rows:]
            for step in range(steps):
                if step == swap % 12:
                    moving[swap % rows] = self.pick(swap)
                xs = np.arange(rows) + step
                outputs, version = await self.model.many(xs, past=[one.past for one in moving])
                results = zip(moving, xs, *outputs, strict=True)
                moving = [one.after(*result, version) for one, *result in results]
            self.episodes += moving

        self.runner.run(main())

    @rule(numbers=st.lists(PICKS, max_size=5))
    def drop(self, numbers):
        for number in numbers[: len(self.episodes)]:
            del self.episodes[number % len(self.episodes)]

    @rule()
    def lose_the_session(self):
        async def main():
            self.server.session(self.client.id).end()
            await self.client.stats()

        self.runner.run(main())
        self.episodes = [one._replace(is_lost=True) for one in self.episodes]

    async def pool_is_exact(self):
        alive = [one for one in self.episodes if not one.is_lost]
        entries = {name for one in alive for name in one.names[-WINDOW:]}

        def matches():
            stats = self.server.stats()["keys"]["m"]
            return (stats["pasts"], stats["past_bytes"]) == (len(alive), len(entries) * ENTRY_BYTES)

        await until(matches, 5)

    def teardown(self):
        with self.runner:
            try:
                self.runner.run(self.pool_is_exact())
                self.episodes = []
                self.runner.run(self.pool_is_exact())
            finally:
                self.runner.run(self.exits.aclose())


@pytest.mark.timeout(600)
def test_each_answer_is_the_full_pass_and_nothing_is_left(monkeypatch, request):
    monkeypatch.setattr(pasts, "_SHORTEST_BLOCK", 2)
    monkeypatch.setattr(pasts, "_LEAST_SPARE_COLUMNS", 2)
    monkeypatch.setattr(pasts, "_LEAST_SPARE_SLOTS", 1)  # so that slots are soon used again
    examples = 400 if request.config.option.long else 15
    run_state_machine_as_test(
        Machine, settings=settings(max_examples=examples, stateful_step_count=25)
    )
