"""Batches that run out of memory."""

import asyncio
import math
import types
import weakref

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl.server.inference.recovery import Ceiling, is_out_of_memory

ERRORS = {
    "card": lambda: torch.OutOfMemoryError("no room"),
    "host": MemoryError,
    "library": lambda: RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"),
}


class Hungry:
    """Negates its rows, if there are no more of them than it has room for."""

    def __init__(self, room, error=MemoryError):
        self.room, self.error, self.sizes = room, error, []

    def __call__(self, x):
        self.sizes.append(len(x))
        if len(x) > self.room:
            raise self.error()
        return -x

    async def batches_for(self, client, rows):
        """The size of each batch that is tried for one `many`, whose answer must be right."""
        self.sizes = []
        answers = await client.model("f").many(np.arange(rows))
        assert answers.tolist() == [-row for row in range(rows)]
        return self.sizes


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The batches' clock, which moves only when a test moves it."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr("asyncrl.server.inference.recovery.now", lambda: clock.now)
    return clock


@pytest.mark.parametrize("error", ERRORS)
async def test_a_batch_that_runs_out_of_memory_is_halved_and_later_ones_are_smaller(
    server, client, error
):
    server.bind("f", hungry := Hungry(20, ERRORS[error]), max_batch=64)
    assert await hungry.batches_for(client, 64) == [64, 32, 16, 16, 32, 16, 16]
    assert await hungry.batches_for(client, 64) == [16] * 4
    assert (await client.stats())["keys"]["f"]["max_batch"] == 16


async def test_each_caller_in_a_batch_that_is_split_gets_its_own_answer(server, client):
    server.bind("f", hungry := Hungry(3), min_batch=30, max_wait=math.inf)
    async with asyncrl.connect(server.address) as other:
        *singles, many = await asyncio.gather(
            *(client.call("f", row) for row in range(10)),
            *(other.call("f", row) for row in range(10, 17)),
            other.model("f").many(np.arange(17, 30)),
        )
    assert [*singles, *many] == [-row for row in range(30)]
    assert hungry.sizes[0] == 30
    assert sum(size for size in hungry.sizes if size <= 3) == 30  # No row was answered twice.


async def test_batches_grow_again_once_the_memory_is_back(server, client, clock):
    server.bind("f", hungry := Hungry(20), max_batch=64)
    await hungry.batches_for(client, 64)
    hungry.room = math.inf
    for seconds, size in [(9, 16), (10, 32), (20, 64), (99, 64)]:
        clock.now = seconds
        assert await hungry.batches_for(client, 128) == [size] * (128 // size)


async def test_a_failed_batch_gives_its_memory_back_before_its_halves_run(server, client):
    blocks, held = weakref.WeakSet(), []

    class Block:
        pass

    def allocating(x):
        held.append(len(blocks))
        blocks.add(block := Block())
        if len(x) > 2:
            errors.append(MemoryError(f"{block} was not enough"))  # As a log might keep it.
            raise errors[-1]
        return x

    errors = []
    server.bind("f", allocating)
    await client.model("f").many(np.arange(4))
    assert held == [0, 0, 0]


async def test_another_error_neither_splits_one_callers_rows_nor_shrinks_batches(server, client):
    server.bind("f", hungry := Hungry(20, lambda: RuntimeError("bad shapes")), max_batch=64)
    with pytest.raises(asyncrl.RemoteError, match="bad shapes"):
        await hungry.batches_for(client, 64)
    assert hungry.sizes == [64]
    assert await hungry.batches_for(client, 20) == [20]


@pytest.mark.parametrize("place", [0, 40, 63])
async def test_one_row_that_is_too_large_does_not_shrink_the_batches(server, client, place):
    def model(x):
        sizes.append(len(x))
        if (x == place).any():
            raise MemoryError
        return -x

    sizes = []
    server.bind("f", model, min_batch=64, max_batch=64, max_wait=math.inf)
    answers = await asyncio.gather(*map(client.model("f"), range(64)), return_exceptions=True)
    assert "MemoryError" in str(answers.pop(place))
    assert answers == [-row for row in range(64) if row != place]
    assert sizes[0] == 64
    server.configure("f", min_batch=1)
    sizes.clear()
    await client.model("f").many(np.arange(100, 164))
    assert sizes == [64]


def test_the_ceiling_doubles_every_ten_seconds_from_its_last_failure():
    ceiling = Ceiling()
    ceiling.lower(64, now=100)
    assert [ceiling.rows(now) for now in (101, 111, 135)] == [32, 64, 256]
    ceiling.lower(128, now=135)
    assert ceiling.rows(136) == 64
    assert ceiling.rows(1e9) > 1e9


def test_the_allocator_of_any_device_is_known_to_be_out_of_memory(device):
    with pytest.raises(RuntimeError) as caught:
        torch.empty(1 << 50, device=device)
    assert is_out_of_memory(caught.value)
    assert not is_out_of_memory(RuntimeError("shapes cannot be multiplied"))
