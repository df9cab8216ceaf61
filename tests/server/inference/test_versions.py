"""Weights, their versions, and pins."""

import asyncio
import itertools
import weakref

import numpy as np
import pytest
import torch
from fakes import Scale, assert_same, factor, running, stat_is, until
from proxy import Proxy

import asyncrl


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bias": torch.zeros(9)}, r"bias has shape \(9,\), not \(2,\)"),
        ({"extra": torch.zeros(1)}, "extra is unexpected"),
        ({"bias": "text"}, "'bias' is not one"),
        ({"bias": torch.zeros(2, dtype=torch.complex64)}, "bias is complex64"),
        ({"bias": torch.full((2,), torch.nan)}, "bias holds NaN"),
    ],
)
async def test_weights_that_do_not_fit_are_refused_whole(server, client, change, cause):
    net = torch.nn.Linear(2, 2)
    server.bind("f", asyncrl.TorchModel(net))
    model = client.model("f")
    with pytest.raises(asyncrl.RequestError, match=cause):
        await model.publish({"weight": torch.zeros(2, 2), "bias": torch.zeros(2)} | change)
    with pytest.raises(asyncrl.RequestError, match="bias is missing"):
        await model.publish({"weight": torch.zeros(2, 2)})
    assert_same(await model.weights(), ({k: v.numpy() for k, v in net.state_dict().items()}, 0))


async def test_publish_captures_the_weights_before_the_optimiser_moves_on(server, client):
    server.bind("f", Scale(size=5000))
    weights = factor(1, 5000)
    publishing = client.model("f").publish(weights)
    weights["factor"][:] = 2
    await publishing
    assert await client.call("f", 1.0) == 1


async def test_one_model_bound_twice_has_separate_weights(server, client):
    model = Scale(7)
    server.bind("newcomer", model)
    server.bind("best", model)
    for value in range(4):
        await client.model("newcomer").publish(factor(value))
    assert await client.call("best", 1.0) == 7


async def test_a_function_has_no_weights(server, client):
    server.bind("f", abs)
    for call in (client.model("f").publish({}), client.model("f").weights()):
        with pytest.raises(asyncrl.RequestError, match="has no weights"):
            await call


async def test_every_answer_matches_its_stamp_under_load(server, client):
    server.bind("f", Scale(0), max_batch=16)
    published, seen = 0, set()

    def enough():
        return published >= 150 and len(seen) > 20

    async def publish():
        nonlocal published
        while not enough():
            published = await client.model("f").publish(factor(published + 1))

    async def call(model, x):
        last = 0
        while not enough():
            floor = max(published, last)
            output, last = await model.stamped(x)
            assert output == x * last and last >= floor
            seen.add(last)

    async with asyncrl.connect(server.address) as other:
        models = [client.model("f"), other.model("f")]
        await asyncio.gather(publish(), *(call(models[i % 2], i + 1.0) for i in range(64)))


async def test_versions_are_announced_and_a_slow_reader_skips(server, client, monkeypatch):
    monkeypatch.setattr("asyncrl.client.announcements._RECHECK_SECONDS", 1000)
    server.bind("best", Scale())
    server.bind("best2", Scale())
    async with asyncrl.connect(server.address) as reader:
        versions = reader.model("best").versions()
        assert await anext(versions) == 0
        for _ in range(3):
            await client.model("best2").publish(factor(1))
        await client.model("best").publish(factor(1))
        assert await anext(versions) == 1
        for _ in range(5):
            await client.model("best").publish(factor(1))
        assert await anext(versions) == 6


async def test_a_missed_announcement_is_made_up_for(server, client, monkeypatch):
    monkeypatch.setattr("asyncrl.client.announcements.Watch.tell", lambda *_: None)
    server.bind("f", Scale())
    versions = client.model("f").versions()
    await anext(versions)
    await client.model("f").publish(factor(1))
    assert await anext(versions) == 1


async def test_a_pin_stays_on_its_version_until_its_last_holder_goes(server, client):
    server.bind("f", Scale(0))
    model = client.model("f")
    await model.publish(factor(1))
    async with asyncrl.connect(server.address) as other:
        async with model.pinned() as frozen:
            await model.publish(factor(2))
            second = other.model("f").pinned(frozen.version)
            shared = await second.__aenter__()
            assert await asyncio.gather(frozen.stamped(1.0), model(1.0)) == [(1, 1), 2]
            assert_same(await frozen.weights(), (factor(1), 1))
        with pytest.raises(asyncrl.RequestError, match="was released"):
            await frozen(1.0)
        await model.publish(factor(3))
        assert list(await shared.many(np.ones(2))) == [1, 1]
        await second.__aexit__(None, None, None)
        await stat_is(client, "keys.f.versions", [3])
    with pytest.raises(asyncrl.RequestError, match="version 1 of 'f' was freed"):
        async with model.pinned(1):
            pass


async def test_freed_versions_give_their_memory_back(server, client):
    alive = weakref.WeakSet()

    class Counted(Scale):
        def clone(self):
            alive.add(twin := Counted())
            return twin

    server.bind("f", Counted())
    model = client.model("f")
    pins = [model.pinned() for _ in range(10)]
    for pin in pins:
        await model.publish(factor(1))
        await (await pin.__aenter__())(1.0)
    assert len(alive) == 10
    for pin in pins:
        await pin.__aexit__(None, None, None)
    await until(lambda: len(alive) <= 3)  # the newest, a spare, and the last batch's


async def test_a_publisher_that_commits_now_and_then_needs_no_more_clones(server, client):
    clones = []

    class Counted(Scale):
        def clone(self):
            clones.append(twin := Counted())
            return twin

    server.bind("f", Counted())
    for _ in range(5):
        await client.commit({})
        for _ in range(4):
            await client.model("f").publish(factor(1))
    assert len(clones) == 3


async def test_a_silent_holders_pin_is_freed_and_it_is_told():
    async with (
        asyncrl.Server("tcp://127.0.0.1:0", session_timeout=1) as server,
        Proxy(server.address) as proxy,
        asyncrl.connect(server) as client,
        asyncrl.connect(proxy.address) as holder,
    ):
        server.bind("f", Scale())
        async with holder.model("f").pinned() as frozen:
            await client.model("f").publish(factor(1))
            proxy.refusing = True
            proxy.cut()
            await stat_is(client, "keys.f.versions", [1])
            proxy.refusing = False
            for _ in range(2):  # one that was waiting, and one made afterwards
                with pytest.raises(asyncrl.SessionLost):
                    await frozen(1.0)
        assert await holder.call("f", 1.0) == 1


async def test_too_many_pinned_versions_are_refused():
    limits = asyncrl.Limits(pinned_versions=1)
    async with asyncrl.Server(limits=limits) as server, asyncrl.connect(server) as client:
        server.bind("f", Scale())
        model = client.model("f")
        async with model.pinned(), model.pinned():
            await model.publish(factor(1))
            with pytest.raises(asyncrl.RequestError, match="pinned_versions"):
                await model.pinned().__aenter__()


async def test_many_runs_on_one_version_while_weights_are_published(server, client):
    server.bind("f", Scale(0), max_batch=8)
    model = client.model("f")

    async def publish():
        for version in itertools.count(1):
            await model.publish(factor(version))

    versions = set()
    async with running(publish()):
        while len(versions) < 5:
            output, version = await model.stamped.many(np.arange(300.0))
            assert_same(output, np.arange(300.0) * version)
            versions.add(version)
    assert (await model.many(np.zeros((0, 3)))).shape == (0, 3)
