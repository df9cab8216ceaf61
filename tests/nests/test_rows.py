"""Each caller gets its own row, in the containers and dtypes that the model gave."""

import asyncio
import math
import random

import numpy as np
import pytest
import torch
from fakes import assert_same

import asyncrl


class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, x, shift=None):
        if (x == 99).any():
            raise ValueError("poisoned row")
        y = self.layer(x.float())
        return {"y": y, "echo": (x, [shift])}


@pytest.mark.parametrize("seed", range(12))
async def test_each_caller_gets_its_own_row_whatever_the_mix(server, seed):
    dice, rng = random.Random(seed), np.random.default_rng(seed)
    torch.manual_seed(seed)
    nets = {"a": Mixer(), "b": Mixer()}
    for key, net in nets.items():
        server.bind(key, asyncrl.TorchModel(net), max_batch=dice.choice([1, 7, 64]))
    checked = 0

    async def one_call(client):
        nonlocal checked
        key, many = dice.choice("ab"), dice.random() < 0.15
        shape = (dice.randint(1, 20),) * many + dice.choice([(3,), (2, 3), (5, 3), (4,)])
        x = rng.integers(0, 50, shape).astype(dice.choice(["f4", "f8", "i4", "u1"]))
        if poisoned := dice.random() < 0.05:
            x.flat[-1] = 99
        kwargs = {"shift": dice.randint(0, 9)} if not many and dice.random() < 0.3 else {}
        model = client.model(key)
        call = asyncio.create_task(model.many(x, **kwargs) if many else model(x, **kwargs))
        if dice.random() < 0.2:
            for _ in range(dice.randint(1, 4)):
                await asyncio.sleep(0)
            call.cancel()
        await asyncio.wait([call])
        if call.cancelled():
            return
        if poisoned or shape[-1] != 3:
            assert isinstance(call.exception(), asyncrl.RemoteError)
            causes = ["poisoned row"] * poisoned + ["shapes cannot"] * (shape[-1] != 3)
            assert any(cause in str(call.exception()) for cause in causes)
            return
        direct = nets[key](torch.from_numpy(x))["y"].detach().numpy()
        np.testing.assert_allclose(call.result()["y"], direct, rtol=1e-4, atol=1e-4)
        assert_same(call.result()["echo"], (x, [np.int64(kwargs["shift"]) if kwargs else None]))
        checked += 1

    async def caller(client):
        for _ in range(4):
            await one_call(client)

    async with asyncrl.connect(server.address) as first, asyncrl.connect(server) as second:
        await asyncio.gather(*(caller(dice.choice([first, second])) for _ in range(80)))
    assert checked > 100


async def test_numbers_strings_and_nests_are_stacked_and_come_back(server, client):
    def echo(*args, **kwargs):
        batches.append((args, kwargs))
        return args, kwargs

    batches = []
    server.bind("echo", echo, min_batch=3, max_wait=math.inf)
    rows = [(i, i / 2, f"s{i}\0", b"\0", {7: [None, bool(i)]}) for i in range(3)]
    results = await asyncio.gather(*(client.call("echo", *row, name=row[0]) for row in rows))
    assert results == [(row, {"name": row[0]}) for row in rows]
    (args, kwargs), _trial = batches
    assert_same(args[:2], (np.arange(3), np.arange(3) / 2))
    assert list(args[2]) == ["s0\0", "s1\0", "s2\0"]
    assert_same(kwargs, {"name": np.arange(3)})


@pytest.mark.parametrize("size", [2, 100_000])
async def test_changing_an_array_after_the_call_changes_nothing(server, client, size):
    server.bind("echo", lambda x: x)
    server.bind("ragged", lambda x: x, collate=lambda calls: (np.array([x for (x,) in calls]),))
    server.expose("plain", lambda x: x)
    for _ in range(2):  # before the client knows the names, and after
        array = np.ones(size)
        calls = [client.model(key)(array) for key in ("echo", "ragged")]
        calls += [client.call("plain", array), client.model("echo").many(array)]
        array[:] = 0
        for result in await asyncio.gather(*calls):
            assert_same(result, np.ones(size))


async def test_a_model_may_reuse_its_output_and_a_caller_may_write_to_its_row(server):
    buffer = np.zeros((4, 5000))

    def reusing(x):
        buffer[: len(x)] = x[:, None]
        return buffer[: len(x)]

    server.bind("reusing", reusing, max_batch=4)
    async with asyncrl.connect(server) as client:
        rows = await asyncio.gather(*(client.call("reusing", float(i)) for i in range(16)))
        assert_same(await client.model("reusing").many(np.arange(16.0)), np.array(rows))
    assert [row[-1] for row in rows] == list(range(16))
    assert all(row.flags.writeable and row.flags.owndata for row in rows)


async def test_collate_and_split_batch_ragged_rows_by_method(server, client):
    class Ragged(torch.nn.Module):
        def forward(self, x):
            return x

        def double(self, padded):
            sizes.append(len(padded))
            return padded * 2

    def pad(calls):
        width = max(len(row) for (row,) in calls)
        return (np.array([[*row, *[0] * (width - len(row))] for (row,) in calls]),)

    def trim(output, calls):
        return [output[i, : len(row)].tolist() for i, (row,) in enumerate(calls)]

    sizes = []
    model = asyncrl.TorchModel(Ragged(), methods=["double"])
    server.bind("f", model, collate={"double": pad}, split={"double": trim})
    double = client.model("f").method("double")
    await double([0])
    rows = [list(range(n)) for n in range(1, 9)]
    server.configure("f", min_batch=8, max_wait=math.inf)
    assert await asyncio.gather(*map(double, rows)) == [[2 * x for x in row] for row in rows]
    assert sizes == [1, 8]
    server.configure("f", min_batch=1)
    assert await client.call("f", 3) == 3
    bad, good = await asyncio.gather(double(None), double([1]), return_exceptions=True)
    assert isinstance(bad, asyncrl.RemoteError) and good == [2]
    assert_same(await double.many(np.array([[1], [2]])), [np.array([2, 4])])


async def test_options_are_not_stacked_and_handles_combine(server, client):
    server.bind("f", lambda x, power=1, sign=1: x**power * sign)
    f = client.model("f")
    handles = [f, f.options(power=2), f.options(power=3).stamped.options(sign=-1)]
    assert await asyncio.gather(*(handle(2) for handle in handles)) == [2, 4, (-8, 0)]


LEAVES = [
    *(None, True, -3, 2**63, -(2**70), 1.5, 2j, "text", "tëxt", b"\0", b"", ""),
    *(np.float16(1), np.uint64(7), np.True_, np.complex64(1j)),
    *(np.datetime64("2020-01-01"), np.timedelta64(3, "s"), np.array(2.0), np.zeros((0, 3))),
    *(
        np.arange(6).reshape(2, 3).T,
        np.arange(3, dtype=">i2"),
        np.zeros(5000),
        np.ones(2, "m8[5s]"),
    ),
    *(np.array(["a", "bc"]), np.array([b"a"]), np.array(["a", b"b"], object)),
    *([], (), {}, [1, [2.0]], {1: "a"}, {"é": np.ones(2)}, tuple(range(40))),
]


async def test_ragged_rows_of_every_leaf_type_come_back_as_they_went(server, client):
    def echo(calls):
        return [x for (x,) in calls]

    server.bind("f", echo, collate=list, split=lambda output, _: output)
    for rows in (LEAVES, [{"a": leaf, "b": (leaf, 1)} for leaf in LEAVES]):
        assert_same(await asyncio.gather(*(client.call("f", row) for row in rows)), rows)
        for row in rows:
            assert_same(await client.call("f", row), row)


async def test_stacked_rows_may_have_empty_leaves_anywhere(server, client):
    server.bind("f", lambda x: x)
    empty, full = np.zeros((0, 2), "f4"), np.arange(3)
    for row in [empty, (empty, empty), (full, empty), (empty, full), (empty, "text")]:
        for count in (1, 3):
            answers = await asyncio.gather(*(client.call("f", row) for _ in range(count)))
            assert_same(answers, [row] * count)
    assert_same(await client.model("f").many((empty, full[:0])), (empty, full[:0]))
