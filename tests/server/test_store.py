import asyncio
import gc
import tracemalloc

import numpy as np
import pytest
from fakes import assert_same

import asyncrl


async def test_get_set_update_and_delete(client):
    store = client.store
    await store.set("nest", {"a": (np.arange(3), None)})
    await store.update({"x": 1, "y": None})
    assert_same(await store.get("nest"), {"a": (np.arange(3), None)})
    assert await store.get_many(["y", "x"]) == {"y": None, "x": 1}
    assert await store.get("y", "default") is None
    await store.delete("x")
    await store.delete("x")
    assert await store.get("x", "default") == "default"
    for call in (store.get("x"), store.get_many(["y", "x"])):
        with pytest.raises(KeyError, match="x"):
            await call


async def test_increments_are_atomic(server, client):
    async with asyncrl.connect(server.address) as other:
        calls = [each.store.increment("n") for each in (client, other) for _ in range(500)]
        assert sorted(await asyncio.gather(*calls)) == list(range(1, 1001))
    assert await client.store.increment("n", -0.5) == 999.5
    await client.store.set("text", "a")
    with pytest.raises(asyncrl.RequestError, match="its value is a str"):
        await client.store.increment("text")


async def test_wait_sees_a_value_that_lasts_for_one_write(client):
    store = client.store
    waits = [
        asyncio.create_task(wait)
        for wait in (store.wait("n"), store.wait("n", equals=2), store.wait("n", at_least=2.5))
    ]
    await client.stats()
    await asyncio.gather(*(store.increment("n") for _ in range(5)))
    assert await asyncio.gather(*waits) == [1, 2, 3]
    await store.set("flags", {"a": np.ones(2)})
    assert list(await store.wait("flags", equals={"a": np.ones(2)})) == ["a"]


async def test_what_a_reader_writes_to_does_not_change_the_store(server):
    async with asyncrl.connect(server) as client:
        await client.store.set("big", np.ones(100_000))
        (await client.store.get("big"))[:] = 0
        assert (await client.store.get("big")).all()


async def test_a_full_store_refuses_the_whole_update():
    limits = asyncrl.Limits(store_bytes=10_000)
    async with asyncrl.Server(limits=limits) as server, asyncrl.connect(server) as client:
        for _ in range(3):
            await client.store.set("a", bytes(6000))
        with pytest.raises(asyncrl.RequestError, match="store_bytes"):
            await client.store.update({"small": 1, "b": bytes(6000)})
        assert await client.store.get("small", None) is None
        await client.store.delete("a")
        await client.store.set("b", bytes(6000))


async def test_numpy_numbers_and_huge_integers_wake_the_right_waits(client):
    store = client.store
    conditions = {"at_least": 10**400}, {"at_least": 1}, {"equals": np.longdouble(2)}
    never, *woken = (asyncio.create_task(store.wait("n", **one)) for one in conditions)
    await asyncio.create_task(store.set("n", np.float32(0)))
    await store.set("n", np.float32(2))
    assert await asyncio.gather(*woken) == [2, 2]
    assert not never.done()
    never.cancel()


@pytest.mark.parametrize(
    "value",
    [
        1.5,
        [(np.zeros(4, np.float32), np.zeros((1, 1), np.int8))] * 5,
        [{"return": 0.5, "steps": 1000}, [], "é" * 9, np.float32(1), 10**30],
        np.array(["a few", "texts"], object),
        np.zeros(1 << 14, np.uint8),
    ],
    ids=["number", "small arrays", "containers", "texts", "own frame"],
)
async def test_the_store_counts_the_memory_that_its_values_take(value):
    async with asyncrl.Server() as server, asyncrl.connect(server) as client:
        await client.store.set("first", value)
        tracemalloc.start()
        try:
            await client.store.update({f"key {n}": value for n in range(700)})
            await client.stats()
            gc.collect()
            taken, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert taken < server.stats()["store"]["bytes"] < 2.5 * taken


@pytest.mark.parametrize(
    ("wanted", "other", "equal"),
    [
        (1, "1", np.float32(1)),
        ([0, 1], [0, [1]], np.arange(2)),
        ({"a": 1, "b": 2}, {"a": 1}, {"b": 2.0, "a": True}),
        (np.datetime64("2020", "Y"), 10**400, np.datetime64("2020-01-01")),
    ],
)
async def test_a_wait_is_met_by_an_equal_value_of_any_type(client, wanted, other, equal):
    wait = asyncio.create_task(client.store.wait("k", equals=wanted))
    await asyncio.create_task(client.store.set("k", other))
    await client.store.set("k", equal)
    assert_same(await wait, equal)
