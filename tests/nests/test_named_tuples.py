"""Named tuples keep their names wherever a nest travels, and keys keep their types."""

import asyncio
import collections
import copy
import gc
import pickle
from typing import NamedTuple

import msgpack
import numpy as np
import pytest
import torch
from fakes import running

import asyncrl
from asyncrl.learner import kept
from asyncrl.nests import named
from asyncrl.nests.codec import decode, encode
from asyncrl.nests.plans import read_plan
from asyncrl.nests.rows import stack, stack_or_list

Output = collections.namedtuple("Output", "logits count")
Swapped = collections.namedtuple("Output", "count logits")


class Seen(NamedTuple):
    position: np.ndarray
    inner: Output


SEEN = Seen(np.arange(2.0), Output(np.ones(3), 7))


def assert_is_seen(got):
    assert (type(got).__name__, got._fields) == ("Seen", Seen._fields)
    assert (got.position.tolist(), got.inner.count) == ([0, 1], 7)


async def test_a_model_takes_and_gives_named_tuples(server, client):
    def rebuilt(seen):
        return Seen(seen.position, Output(seen.inner.logits, seen.inner.count))

    server.bind("f", rebuilt)
    server.bind(
        "each", lambda calls: [rebuilt(*c) for c in calls], collate=list, split=lambda o, _: o
    )
    server.bind("text", lambda x: Output(x, ["a"] * len(x)))
    for got in await asyncio.gather(*[client.call(key, SEEN) for key in ("f", "each") * 2]):
        assert_is_seen(got)
    assert (await client.model("f").many(stack([SEEN] * 300))).inner.count.shape == (300,)
    assert (await client.call("text", 1)).count == "a"


async def test_one_handle_tells_tuples_of_the_same_items_apart(server, client):
    server.bind("echo", lambda x: x)
    sent = [Output(1, 2), (1, 2), Swapped(1, 2)]
    got = await asyncio.gather(*map(client.model("echo"), sent))
    assert [getattr(one, "_fields", None) for one in got] == [Output._fields, None, Swapped._fields]


@pytest.mark.parametrize("compile", [False, True])
async def test_a_torch_module_takes_a_named_tuple_and_gives_one_of_torchs(server, client, compile):
    class Best(torch.nn.Module):
        def forward(self, seen):
            return seen.position.max(1)

    module = torch.compile(Best(), backend="eager", fullgraph=True) if compile else Best()
    server.bind("f", asyncrl.TorchModel(module, device="cpu"))
    assert (await client.call("f", SEEN)).indices == 1


async def test_every_service_and_a_checkpoint_keep_the_names(tmp_path):
    async def echo(task):
        assert_is_seen(task)
        return task

    def add_services(server):
        server.expose("echo", echo)
        server.add_queue("q")
        server.add_replay("r", asyncrl.Replay(4))

    async with asyncrl.Server(directory=tmp_path) as server, asyncrl.connect(server) as client:
        add_services(server)
        assert_is_seen(await client.call("echo", SEEN))
        await client.queue("q").put(SEEN)
        assert_is_seen(await client.queue("q").get())
        async with running(client.jobs("j").work(echo)):
            assert_is_seen(*await client.jobs("j").map([SEEN]))
        await client.store.set("seen", SEEN)
        await client.replay("r").add(SEEN)
        await client.checkpoint()
    async with asyncrl.Server(directory=tmp_path) as server, asyncrl.connect(server) as client:
        add_services(server)
        assert_is_seen(await client.store.get("seen"))
        await client.replay("r").add(SEEN)
        assert (await client.replay("r").sample(2)).items.inner.count.tolist() == [7, 7]


def test_a_kept_state_dict_with_a_named_tuple_is_restored():
    class Holder:
        state = Output(1, 2)

        def state_dict(self):
            return {"state": self.state}

        def load_state_dict(self, saved):
            self.state = saved["state"]

    holder = Holder()
    kept.restore("holder", holder, decode(encode(kept.state_of("holder", holder))), lambda: "cpu")
    assert holder.state.count == 2


def test_plain_tuples_of_an_older_checkpoint_still_stack_with_named_ones():
    replay = asyncrl.Replay(4)
    replay.add((1.0, 2))
    replay.add(Output(3.0, 4))
    replay.add_many(Output(np.ones(1), np.ones(1, int)))
    assert replay.state_dict()["packed"] == []
    assert stack([{"a": (1, None)}, {"a": Output(2, None)}])["a"].logits.tolist() == [1, 2]


def test_tuples_whose_fields_differ_are_never_stacked_by_position():
    assert type(stack_or_list([Output(1, 2), (1, 2), Swapped(1, 2)])) is list


def test_a_stand_in_does_what_a_named_tuple_does():
    got = decode(encode(Output(1, 2)))
    assert (got, repr(got), got._asdict()) == ((1, 2), repr(Output(1, 2)), Output(1, 2)._asdict())
    assert got._replace(count=3) == type(got)(1, count=3) == (1, 3)
    for again in (copy.deepcopy(got), pickle.loads(pickle.dumps(got))):
        assert (type(again), again) == (type(got), got)
    renamed = collections.namedtuple("Renamed", ["def", "größe"], rename=True)
    assert decode(encode(renamed(1, 2)))._fields == ("_0", "größe")


@pytest.mark.parametrize(
    "label",
    ["os.system a", "A __class__", "A _make", "A a a", "A a b", "A", "A " + "a" * 5000],
    ids=range(7),
)
def test_a_label_that_is_not_a_name_and_its_fields_is_refused(label):
    with pytest.raises(asyncrl.RequestError, match="malformed"):
        decode([msgpack.packb([msgpack.ExtType(1, label.encode()), 0])])
    with pytest.raises(asyncrl.RequestError, match="malformed"):
        read_plan(msgpack.packb([True, ["tuple", [None], label]]))


def test_a_message_cannot_fill_the_memory_with_classes(monkeypatch):
    monkeypatch.setattr(named, "_MOST_STAND_INS", 200)
    many = [[msgpack.ExtType(1, f"A{n} a".encode()), 0] for n in range(201)]
    with pytest.raises(asyncrl.RequestError, match="200 kinds of named tuple"):
        decode([msgpack.packb(many)])
    gc.collect()
    assert decode([msgpack.packb(many[-1])]).a == 0


async def test_the_key_true_does_not_arrive_as_1(server, client):
    server.bind("echo", lambda x: x)
    echo = client.model("echo")
    for key in (1, True, 1, False, 0):
        for got in (await echo({key: 1.0}), await echo.many({key: np.ones(2)})):
            assert repr(list(got)) == repr([key])
    replay = asyncrl.Replay(2, alpha=0)
    replay.add({1: 1.0})
    replay.add({True: 1.0})
    assert repr([list(item) for item in replay.sample(2).items]) == "[[1], [True]]"
