"""An actor that hangs in a task of its own making is found too."""

import asyncio

import pytest
from fakes import running, until

from asyncrl.monitoring.stuck import StuckTasks


async def in_a_group(work):
    async with asyncio.TaskGroup() as group:
        group.create_task(work)


async def in_a_wait(work):
    async with running(work) as task:
        await asyncio.wait([task])


WAYS = {
    "a task": asyncio.ensure_future,
    "gather": lambda work: asyncio.gather(asyncio.sleep(0), work),
    "wait_for": lambda work: asyncio.wait_for(work, 1000),
    "a group": in_a_group,
    "wait": in_a_wait,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
async def test_a_subtask_is_named_once_it_stands_still(way):
    async def simulate():
        for _ in range(40):
            await asyncio.sleep(0.005)
            assert not watch.description
        await asyncio.Future()

    async def actor():
        with watch.watching_this_task():
            await way(simulate())

    watch = StuckTasks(0.05)
    async with running(watch.keep_looking()), running(actor()):
        await until(lambda: "in simulate" in watch.description)


async def test_tasks_that_an_actor_has_not_started_neither_hide_its_hang_nor_get_the_blame():
    async def tick():
        while True:
            await asyncio.sleep(0.001)

    async def idle():
        await asyncio.Future()

    async def hang():
        await asyncio.Future()

    async def actor():
        with watch.watching_this_task():
            await asyncio.gather(hang())

    watch = StuckTasks(0.05)
    async with running(watch.keep_looking()), running(actor()), running(tick()), running(idle()):
        await until(lambda: watch.description)
        assert watch.description.endswith("in hang")
