import asyncio
import contextlib

import pytest
from fakes import Scale, factor, free_address, stat_is, until
from proxy import Proxy
from wire_client import WireClient, route

import asyncrl


@contextlib.asynccontextmanager
async def replica_of(address, **rules):
    replica = asyncrl.Server("tcp://127.0.0.1:0", follow=address)
    replica.bind("f", Scale(-1), **rules)
    async with replica, asyncrl.connect(replica) as direct:
        yield replica, direct


async def rows_of(client):
    return (await client.stats())["keys"]["f"]["rows"]


async def test_a_late_replica_answers_only_after_its_first_sync_and_then_follows(server, client):
    server.bind("f", Scale(0))
    await client.model("f").publish(factor(1))
    async with replica_of(server.address) as (_, direct):
        assert await direct.model("f").stamped(1.0) == (1, 1)
        await client.model("f").publish(factor(2))
        await stat_is(direct, "keys.f.version", 2)
        for call in (direct.model("f").publish(factor(9)), direct.store.set("a", 1)):
            with pytest.raises(asyncrl.RequestError, match="is a replica"):
                await call


async def test_a_replica_that_misses_announcements_never_answers_with_older_weights(
    server, monkeypatch
):
    monkeypatch.setattr("asyncrl.client.announcements.Watch.tell", lambda *_: None)
    server.bind("f", Scale(0))
    async with replica_of(server.address) as (replica, direct):
        await direct.call("f", 1.0)
        async with asyncrl.connect([server.address, replica.address]) as client:
            model = client.model("f")
            for version in range(1, 20):
                await model.publish(factor(version))
                answers = await asyncio.gather(*(model.stamped(1.0) for _ in range(64)))
                assert set(answers) == {(version, version)}
            assert await rows_of(direct) > 300 and await rows_of(client) > 300


async def test_a_replica_fetches_pinned_versions_and_frees_them(server, client):
    server.bind("f", Scale(0))
    await client.model("f").publish(factor(1))
    async with client.model("f").pinned():
        await client.model("f").publish(factor(2))
        async with replica_of(server.address) as (replica, direct):
            await direct.call("f", 1.0)
            async with asyncrl.connect([server, replica]) as both, both.model("f").pinned(1) as old:
                assert [await old(1.0) for _ in range(6)] == [1] * 6
                await stat_is(direct, "keys.f.versions", [1, 2])
    async with replica_of(server.address) as (replica, direct):
        async with asyncrl.connect([server, replica]) as both, both.model("f").pinned() as old:
            await client.model("f").publish(factor(3))
            await stat_is(direct, "keys.f.version", 3)
            assert [await old(1.0) for _ in range(6)] == [2] * 6
        await stat_is(direct, "keys.f.versions", [3])


async def test_calls_avoid_a_server_that_is_behind(server):
    gate, entered = asyncio.Event(), asyncio.Event()

    async def stuck(x):
        entered.set()
        await gate.wait()
        return x

    server.bind("f", lambda x: x)
    async with asyncrl.Server() as slow, asyncrl.connect([server, slow]) as client:
        slow.bind("f", stuck)
        await client.stats()
        calls = []
        for i in range(40):
            calls.append(asyncio.create_task(client.call("f", i)))
            await until(lambda: sum(not call.done() for call in calls) <= entered.is_set())
        assert await rows_of(client) == 39
        gate.set()
        assert await asyncio.gather(*calls) == list(range(40))


async def test_a_key_that_only_one_server_binds_is_found(server):
    async with asyncrl.Server() as other, asyncrl.connect([server, other]) as client:
        other.bind("value", Scale(2))
        assert await client.call("value", 1.0) == 2
        assert await client.model("value").publish(factor(3)) == 1
        with pytest.raises(asyncrl.RequestError, match="it serves: value"):
            await client.call("policy", 1.0)


@pytest.mark.parametrize("death", ["cut", "swallow"])
async def test_calls_carry_on_when_a_replica_dies_holding_some(server, death):
    server.bind("f", Scale(2))
    async with (
        replica_of(server.address, min_batch=200, max_wait=float("inf")) as (replica, direct),
        Proxy(replica.address) as proxy,
    ):
        await direct.model("f").weights()
        async with asyncrl.connect([server.address, proxy.address, free_address()]) as client:
            calls = asyncio.gather(*map(client.model("f"), range(100)))

            async def holding():
                return (await direct.stats())["keys"]["f"]["waiting_rows"]

            await until(holding)
            proxy.refusing = True
            getattr(proxy, death)()
            assert await asyncio.wait_for(calls, 25) == list(range(0, 200, 2))


async def test_a_replica_follows_a_restarted_primary_back_to_version_zero():
    address = free_address()
    async with replica_of(address) as (_, direct):
        for value in (1, 2):
            primary = asyncrl.Server(address)
            primary.bind("f", Scale(value))
            async with primary:

                async def follows(value=value):
                    return await direct.model("f").stamped(1.0) == (value, 0)

                await until(follows)
        assert await direct.call("f", 1.0) == 2


async def test_requests_to_a_replica_without_its_primary_end_together(server, monkeypatch):
    monkeypatch.setattr("asyncrl.server.inference.replica._LOST_SECONDS", 1.0)
    monkeypatch.setattr("asyncrl.server.server._PRIMARY_SECONDS", 3600.0)
    server.bind("f", Scale(2))
    async with Proxy(server.address) as proxy, replica_of(proxy.address) as (replica, direct):
        model = direct.model("f")
        assert await model(1.0) == 2
        proxy.refusing = True
        proxy.cut()

        def call_a_later_version():
            with WireClient(replica.address) as wire:
                wire.call(1, route("f", ["array", "<f8", []]), 1, bytes(8), pin=7)

        needy = [asyncio.to_thread(call_a_later_version), *(model.weights() for _ in range(20))]
        errors = await asyncio.wait_for(asyncio.gather(*needy, return_exceptions=True), 30)
        assert all(f"cannot reach that at {proxy.address}" in str(error) for error in errors)
        assert (await model(1.0), await anext(model.versions())) == (2, 0)

        async def has_recovered():
            with contextlib.suppress(asyncrl.Disconnected):
                return await model.weights()

        proxy.refusing = False
        await until(has_recovered)


async def test_a_call_that_a_cut_off_replica_cannot_answer_goes_to_the_primary(server, monkeypatch):
    monkeypatch.setattr("asyncrl.server.inference.replica._LOST_SECONDS", 1.0)
    monkeypatch.setattr("asyncrl.protocol.client_session._LAGGING_SECONDS", 3600.0)
    server.bind("f", Scale(2))
    async with Proxy(server.address) as proxy, replica_of(proxy.address) as (replica, direct):
        await direct.call("f", 1.0)
        async with asyncrl.connect([server, replica], prefer=replica) as client:
            proxy.refusing = True
            proxy.cut()
            await client.model("f").publish(factor(3))
            assert await asyncio.wait_for(client.model("f").stamped(1.0), 20) == (3, 1)


@contextlib.asynccontextmanager
async def primary_with(address, value):
    """A server without a directory, whose version 1 has this factor."""
    primary = asyncrl.Server(address)
    primary.bind("f", Scale(0))
    async with primary, asyncrl.connect(primary) as learner:
        await learner.model("f").publish(factor(value))
        yield


async def test_a_pin_on_a_replica_is_lost_when_its_primary_starts_again():
    address = free_address()
    async with replica_of(address) as (_, direct), contextlib.AsyncExitStack() as pins:
        async with primary_with(address, 111):
            frozen = await pins.enter_async_context(direct.model("f").pinned())
            assert await frozen.stamped(1.0) == (111, 1)
        async with primary_with(address, 222), asyncrl.connect(address) as other:
            await other.model("f").publish(factor(333))
            await until(lambda: answers(direct, 333))
            with pytest.raises(asyncrl.SessionLost):
                await frozen(1.0)
            async with direct.model("f").pinned() as again:
                assert await again.stamped(1.0) == (333, 2)


async def answers(client, value):
    with contextlib.suppress(asyncrl.SessionLost):  # A lost pin ends its client's session.
        return await client.call("f", 1.0) == value


async def test_a_replica_gives_no_new_weights_for_a_pin_whose_loss_the_client_has_not_seen():
    address = free_address()
    async with replica_of(address) as (replica, direct), contextlib.AsyncExitStack() as later:
        async with primary_with(address, 111):
            proxy = await later.enter_async_context(Proxy(address))
            servers = [proxy.address, replica.address]
            client = await later.enter_async_context(asyncrl.connect(servers, prefer=replica))
            await until(lambda: answers(direct, 111))
            frozen = await later.enter_async_context(client.model("f").pinned())
            assert await frozen(1.0) == 111
            proxy.swallow()
        async with primary_with(address, 222):
            await until(lambda: answers(direct, 222))
            rows = await rows_of(direct)
            call = asyncio.create_task(frozen(1.0))
            await stat_is(direct, "keys.f.rows", rows + 1)
            proxy.cut()
            with pytest.raises(asyncrl.SessionLost):
                await call
