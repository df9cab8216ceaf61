"""The limit `objects`, on each way by which small values reach a server."""

import numpy as np
import pytest
from fakes import served

import asyncrl

LIMIT = 2000


def requests(client, count):
    nest = [[n] for n in range(count // 2)]
    return {
        "small arrays": lambda: client.store.set("a", [np.zeros(1)] * (count // 6)),
        "one list": lambda: client.store.set("a", [0] * count),
        "one dict": lambda: client.store.set("a", dict.fromkeys(range(count))),
        "rows of text": lambda: client.model("f").many(np.array(["a"] * (count // 3), object)),
        "options": lambda: client.model("f").options(nest=nest)(0),
        "a collated call": lambda: client.call("collated", nest),
        "a layout": lambda: client.call("f", 0, nest=[np.zeros(1)] * (count // 5)),
    }


@pytest.mark.parametrize("kind", requests(None, 0))
async def test_a_request_over_the_limit_is_refused_and_one_under_it_is_not(kind):
    async with served(objects=LIMIT) as (server, client):
        server.bind("f", lambda rows, nest=None: rows)
        server.bind("collated", lambda rows: rows, collate=lambda calls: np.zeros(len(calls)))
        with pytest.raises(asyncrl.RequestError, match=r"limit objects allows \(2,000\)"):
            await requests(client, LIMIT + 200)[kind]()
        await requests(client, LIMIT - 200)[kind]()


async def test_a_large_array_is_one_value_and_a_commit_has_more_room():
    async with served(objects=LIMIT) as (_, client):
        await client.store.set("a", np.zeros(100 * LIMIT, np.uint8))
        await client.commit({"table": list(range(10 * LIMIT))})
        assert len(await client.store.get("table")) == 10 * LIMIT
