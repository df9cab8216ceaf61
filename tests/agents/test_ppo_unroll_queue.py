"""PPO's learner gets each fresh step once, in batches, whatever else holds room in their queue."""

import asyncio
import contextlib

import numpy as np
import pytest
from fakes import until
from test_ppo import unroll_of

import asyncrl
from asyncrl.agents.ppo import unroll_queue
from asyncrl.agents.ppo.unrolls import Item, group_sizes
from asyncrl.concurrency.tasks import running

ITEM = Item({"policy": unroll_of([4])}, {"policy": 0})


def config_of(actors=1, **settings):
    settings = {"unroll": 4, "batch_size": 8, "max_lag": 1} | settings
    return asyncrl.load_config("cartpole", {"settings": settings, "rollout.concurrency": actors})


@pytest.fixture
def queue(server, client):
    server.add_queue("unrolls", 16)
    return client.queue("unrolls")


async def test_items_beyond_the_lag_bound_are_dropped_and_counted(client, queue):
    for version in (5, 6, 10):
        await queue.put(Item({"policy": unroll_of([4], first=10 * version)}, {"policy": version}))
    async with contextlib.aclosing(
        unroll_queue.UnrollQueue(client, config_of(max_lag=4))
    ) as unrolls:
        batch = await unrolls.next_batch({"policy": 10})
    assert batch["policy"].rewards[::4].tolist() == [60, 100]
    assert unrolls.dropped_steps == 4


@pytest.mark.parametrize("max_lag", [0, 1, 2, 3, 4])
@pytest.mark.parametrize("actors", [3, 16, 23, 32])
async def test_one_workers_steps_are_all_trained_on_once_and_in_time(
    client, queue, actors, max_lag
):
    """Items come in whole sequences of any length, and their size need not divide a batch's."""
    config, rng = (
        config_of(actors, unroll=8, batch_size=128, max_lag=max_lag),
        np.random.default_rng(0),
    )
    group = max(group_sizes(config, actors, 1))
    version, begun_at = 0, []

    async def play():
        while True:
            async with queue.slot() as put:
                lengths = [n for cut in rng.integers(8, size=group) for n in (cut, 8 - cut) if n]
                unroll = unroll_of(lengths, first=len(begun_at))
                begun_at.extend([version] * unroll.steps)
                await put(Item({"policy": unroll}, {"policy": version}))

    await queue.resize(1)
    trained, sizes = [], []
    async with (
        contextlib.aclosing(unroll_queue.UnrollQueue(client, config)) as unrolls,
        running(play()),
    ):
        for _ in range(30):
            (unroll,) = (await unrolls.next_batch({"policy": version})).values()
            steps = unroll.rewards.astype(int).tolist()
            assert version - min(begun_at[step] for step in steps) <= max_lag
            assert unroll.lengths.sum() == len(steps)
            trained += steps
            sizes.append(len(steps))
            version += 1
    assert trained == list(range(len(trained)))
    assert min(sizes) >= 120
    if max_lag > 3:
        assert max(sizes) <= 136


async def test_a_hung_worker_that_holds_every_slot_does_not_stop_the_run(
    client, queue, monkeypatch
):
    monkeypatch.setattr(unroll_queue, "_STUCK_SECONDS", 0.05)
    await queue.resize(2)

    async def play():
        while True:
            async with queue.slot() as put:
                await put(ITEM)

    unrolls = unroll_queue.UnrollQueue(client, config_of())
    async with queue.slot(), queue.slot(), contextlib.aclosing(unrolls), running(play()):
        for _ in range(5):
            async with asyncio.timeout(30):
                assert (await unrolls.next_batch({"policy": 0}))["policy"].steps == 8


async def test_a_learner_starts_while_the_one_before_waits_for_a_larger_batch(
    server, client, queue
):
    replaced = asyncio.create_task(queue.get_many(16))
    await until(lambda: server.stats()["queues"]["unrolls"]["waiting_gets"])

    async def learn():
        async with contextlib.aclosing(unroll_queue.UnrollQueue(client, config_of())) as unrolls:
            return (await unrolls.next_batch({"policy": 0}))["policy"].steps

    learning = asyncio.create_task(learn())
    await until(lambda: learning.done() or server.stats()["queues"]["unrolls"]["waiting_gets"] == 2)
    replaced.cancel()
    await asyncio.gather(queue.put(ITEM), queue.put(ITEM))
    assert await learning == 8
