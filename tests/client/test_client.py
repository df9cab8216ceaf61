"""What a client knows of itself and its servers, its pinned views, and the server it prefers."""

import asyncio
import contextlib
import math

import numpy as np
import pytest
from fakes import Scale, factor, stat_is, until

import asyncrl


@contextlib.contextmanager
def two_servers():
    """The answers of "f" show which server gave them."""
    with (
        asyncrl.serve_blocking("tcp://127.0.0.1:0") as first,
        asyncrl.serve_blocking("tcp://127.0.0.1:0") as second,
    ):
        first.bind("f", Scale(1))
        second.bind("f", Scale(2))
        second.expose("second", lambda: None)
        yield first, second


async def test_each_client_has_its_own_id_which_outlasts_its_session(server, client):
    async with asyncrl.connect(server.address) as other:
        assert other.id != client.id
    name = client.id
    server.session(name).end()
    await client.stats()
    assert client.id == name
    assert server.session(name).is_connected()


async def test_the_id_is_the_one_that_the_first_server_knows(server):
    async with (
        asyncrl.Server("tcp://127.0.0.1:0") as second,
        asyncrl.connect([server.address, second.address]) as client,
    ):
        assert server.session(client.id).is_connected()


async def test_serves_knows_the_keys_and_functions_of_every_server_and_nothing_else(server):
    server.bind("key", Scale())
    server.expose("function", abs)
    server.add_queue("queue")
    async with (
        asyncrl.Server("tcp://127.0.0.1:0") as second,
        asyncrl.connect([server.address, second.address]) as client,
    ):
        names = ["key", "function", "queue", "late", "", None]
        assert list(filter(client.serves, names)) == ["key", "function"]
        second.bind("late", abs)
        await until(lambda: client.serves("late"))


async def test_a_pinned_view_stays_on_its_keys_versions_and_the_client_moves_on(server, client):
    for key in "abc":
        server.bind(key, Scale(2))
    await client.model("b").publish(factor(3))
    async with client.pinned(["a", "b"]) as view:
        for key in "abc":
            await client.model(key).publish(factor(5))
        assert [view.model(key).version for key in "abc"] == [0, 1, None]
        assert [await view.model(key).stamped(1.0) for key in "abc"] == [(2, 0), (3, 1), (5, 1)]
        assert [await view.call(key, 1.0) for key in "abc"] == [2, 3, 5]
        assert [await client.call(key, 1.0) for key in "abc"] == [5, 5, 5]
        await view.store.set("shared", 1)
    assert await client.store.get("shared") == 1
    await stat_is(client, "keys.a.versions", [1])
    await stat_is(client, "keys.b.versions", [2])
    with pytest.raises(asyncrl.RequestError, match="was released"):
        await view.call("a", 1.0)


async def test_a_pinned_view_takes_one_name_or_a_mapping_of_versions(server, client):
    server.bind("policy", Scale(2))
    async with client.pinned("policy") as first:
        await client.model("policy").publish(factor(3))
        async with client.pinned({"policy": 0}) as old, client.pinned({"policy": 1}) as new:
            await client.model("policy").publish(factor(4))
            assert [await view.call("policy", 1.0) for view in (first, old, new)] == [2, 2, 3]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["a", "polcy"], "'polcy' on tcp://.*it serves: a, b"),
        ({"a": 0, "b": 7}, "version 7 of 'b' was freed or never published"),
        (["a", 5], "a name is a string"),
    ],
)
async def test_a_view_that_is_refused_names_the_cause_and_keeps_no_pin(server, client, keys, cause):
    server.bind("a", Scale())
    server.bind("b", Scale())
    with pytest.raises(asyncrl.RequestError, match=cause):
        async with client.pinned(keys):
            pass
    await client.model("a").publish(factor(1))
    await stat_is(client, "keys.a.versions", [1])


async def test_the_preferred_server_gets_every_call_whatever_its_load():
    with two_servers() as (first, second):
        second.configure("f", min_batch=21, max_wait=math.inf)
        addresses = [first.address, second.address]
        async with asyncrl.connect(addresses, prefer=second.address) as client:
            await until(lambda: client.serves("second"))
            calls = []
            for count in range(1, 21):
                calls.append(asyncio.create_task(client.call("f", 1.0)))
                await until(lambda n=count: second.stats()["keys"]["f"]["waiting_rows"] == n)
            assert await asyncio.gather(*calls, client.call("f", 1.0)) == [2] * 21
            await client.store.set("a", 1)
        assert (first.stats()["store"]["keys"], second.stats()["store"]["keys"]) == (1, 0)


async def test_calls_that_the_preferred_server_cannot_take_go_to_another(server):
    server.bind("f", Scale(1))
    server.bind("g", Scale(3))
    async with contextlib.AsyncExitStack() as exits:
        near = await exits.enter_async_context(asyncrl.Server())
        near.bind("f", Scale(2))
        near.expose("near", abs)
        async with asyncrl.connect([server.address, near], prefer=near) as client:
            await until(lambda: client.serves("near"))
            assert [await client.call(key, 1.0) for key in "ffgg"] == [2, 2, 3, 3]
            await exits.aclose()
            assert await client.call("f", 1.0) == 1


@pytest.mark.parametrize(
    ("prefer", "cause"),
    [("tcp://127.0.0.1:0", "cannot prefer tcp://127.0.0.1:0"), ("http://a:1", "http"), (5, "5")],
)
async def test_only_one_of_the_servers_can_be_preferred(server, prefer, cause):
    with pytest.raises(asyncrl.ConfigError, match=cause):
        asyncrl.connect(server.address, prefer=prefer)
    with (
        pytest.raises(asyncrl.ConfigError, match=cause),
        asyncrl.connect_blocking(server.address, prefer=prefer),
    ):
        pass


def test_a_blocking_client_prefers_a_server_too():
    with (
        two_servers() as (first, second),
        asyncrl.connect_blocking([first.address, second.address], prefer=second.address) as client,
    ):
        client.call("second")
        assert [client.call("f", 1.0) for _ in range(6)] == [2] * 6


def test_a_blocking_client_has_an_id_knows_what_is_served_and_gives_pinned_views():
    with two_servers() as (server, _), asyncrl.connect_blocking(server.address) as client:
        assert server.session(client.id).is_connected()
        assert (client.serves("f"), client.serves("second")) == (True, False)
        with client.pinned(["f"]) as view:
            client.model("f").publish(factor(3))
            assert (view.call("f", 1.0), view.model("f").stamped(1.0)) == (1, (1, 0))
            assert client.call("f", 1.0) == 3
        with pytest.raises(asyncrl.RequestError, match="was released"):
            view.call("f", 1.0)


@pytest.mark.parametrize("keys", [5, None, {"f": "x"}, {"f": 0.7}])
async def test_pinned_refuses_what_is_no_key_or_no_version(server, client, keys):
    server.bind("f", Scale())
    with pytest.raises(asyncrl.RequestError, match=r"takes keys|whole number"):
        async with client.pinned(keys):
            pass


async def test_a_server_that_is_listed_by_its_address_can_be_preferred(server):
    server.bind("f", Scale(2))
    async with asyncrl.connect([server.address], prefer=server) as client:
        assert await client.model("f")(1.0) == 2


@pytest.mark.parametrize("rows", [1, 3])
async def test_many_gives_the_numbers_that_split_returns(server, client, rows):
    server.bind("f", lambda x: x.sum(1), split=lambda out, _: list(out))
    assert (await client.model("f").many(np.ones((rows, 4)))).tolist() == [4] * rows


async def test_many_does_not_overtake_a_call_that_was_made_first(server, client):
    seen = []
    server.bind("f", lambda x: seen.extend(x) or x)
    model = client.model("f")
    await model(0)
    await asyncio.gather(model(1), model.many([2]))
    assert seen == [0, 1, 2]


async def test_a_float_is_no_dict_key_even_after_the_integer_that_equals_it(server, client):
    server.bind("f", lambda x: x)
    assert await client.model("f")({1: 2}) == {1: 2}
    with pytest.raises(asyncrl.RequestError, match="key of type float"):
        await client.model("f")({1.0: 2})


async def test_callers_share_batches_again_after_one_was_alone(server, client):
    sizes = []
    server.bind("f", lambda rows: sizes.append(len(rows)) or rows, inline=True)
    model = client.model("f")
    assert [await model(row) for row in range(100)] == list(range(100))
    assert await asyncio.gather(*map(model, range(10))) == list(range(10))
    assert max(sizes[100:]) >= 8  # The first two left at once, and may have run by themselves.
    sizes.clear()
    await asyncio.gather(*map(model, range(10)))
    assert sizes == [10]
