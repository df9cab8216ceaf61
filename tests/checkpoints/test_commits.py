"""Which versions a checkpoint takes, and what its server's owner can add to it."""

import asyncio
import threading

import pytest
from fakes import Scale, factor

import asyncrl


@pytest.fixture
async def server(tmp_path):
    async with asyncrl.Server(directory=tmp_path) as server:
        server.bind("policy", Scale())
        server.bind("other", Scale())
        yield server


async def saved(taker):
    checkpoint = asyncrl.load_checkpoint(await taker.checkpoint())
    factors = {key: weights["factor"].item() for key, weights in checkpoint.weights.items()}
    return factors | checkpoint.store


async def test_a_publish_is_served_at_once_and_saved_with_its_clients_next_commit(server):
    async with asyncrl.connect(server) as learner, asyncrl.connect(server) as another:
        await learner.model("policy").publish(factor(1))
        await learner.commit({"step": 1})
        for value in 2, 3:
            await learner.model("policy").publish(factor(value))
        await another.model("other").publish(factor(8))
        await another.commit()
        assert await another.model("policy")(1.0) == 3
        assert await saved(server) == await saved(another) == {"policy": 1, "other": 8, "step": 1}
        await learner.commit({"step": 3})
        assert await saved(server) == {"policy": 3, "other": 8, "step": 3}
        assert len(server.stats()["keys"]["policy"]["versions"]) == 1
        await learner.model("policy").publish(factor(4))
        assert (await saved(learner))["policy"] == 4
        await learner.model("policy").publish(factor(5))
    assert (await saved(server))["policy"] == 4


async def test_a_commit_that_the_store_refuses_lets_no_version_in(server):
    async with asyncrl.connect(server) as learner:
        await learner.commit()
        await learner.model("policy").publish(factor(2))
        with pytest.raises(asyncrl.RequestError, match="store keys are strings"):
            await learner.commit({1: 1})
        assert (await saved(server))["policy"] == 0


async def test_a_hook_changes_the_checkpoint_and_not_the_store(server):
    server.before_checkpoint(lambda store: store.update(double=2 * store.pop("single")))
    async with asyncrl.connect(server) as client:
        await client.store.set("single", 4)
        assert await saved(client) == {"policy": 0, "other": 0, "double": 8}
        assert await client.store.get("single") == 4


async def test_a_client_that_was_replaced_can_neither_publish_nor_commit(server):
    async with asyncrl.connect(server) as old, asyncrl.connect(server) as new:
        server.bind("g", Scale(0))
        await new.model("g").publish(factor(2))
        server.session(old.id).refuse_publishes("it was replaced")
        for request in old.model("g").publish(factor(1)), old.commit({"n": 1}), old.checkpoint():
            with pytest.raises(asyncrl.RequestError, match="it was replaced"):
                await request
        assert await old.call("g", 1.0) == 2
        assert await new.store.get("n", None) is None


async def test_a_publish_that_is_loading_when_its_client_is_replaced_is_refused(server):
    loading, may_go_on = threading.Event(), threading.Event()

    class Slow(Scale):
        def clone(self):
            loading.set()
            may_go_on.wait(60)
            return super().clone()

    server.bind("g", Slow(0))
    async with asyncrl.connect(server) as old:
        publishing = asyncio.create_task(old.model("g").publish(factor(1)))
        await asyncio.to_thread(loading.wait, 60)
        server.session(old.id).refuse_publishes("it was replaced")
        may_go_on.set()
        with pytest.raises(asyncrl.RequestError, match="it was replaced"):
            await publishing
    assert server.versions()["g"] == 0
