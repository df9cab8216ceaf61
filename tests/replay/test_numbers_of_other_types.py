"""A reward of 0 among floats leaves a replay's samples in columns, and changes no value."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.container import usable_memory

NUMBERS = st.sampled_from(
    [0, -3, 70_000, True, 0.5, 0.1, np.float32(0.1), np.float16(2), np.uint8(200), np.int32(-7)]
)


@given(st.lists(NUMBERS, min_size=1, max_size=12), st.booleans(), st.sampled_from([None, "text"]))
def test_each_number_comes_back_with_its_value(numbers, as_batches, label):
    replay = asyncrl.Replay(5, alpha=0, seed=0)
    for index, number in enumerate(numbers):
        item = {"index": index, "reward": number, "label": label}
        if as_batches:
            replay.add_many({"index": [index], "reward": [number], "label": label and [label]})
        else:
            replay.add(item)
    restored = asyncrl.Replay(5, alpha=0)
    restored.load_state_dict(replay.state_dict())
    for items in (one.sample(20, min_size=1).items for one in (replay, restored)):
        assert items["reward"].tolist() == [np.array(numbers[n]).item() for n in items["index"]]


def test_a_column_keeps_its_dtype_while_that_holds_the_numbers():
    replay = asyncrl.Replay(10)
    for reward in (np.float32(0.5), 0, 1.0, True):
        replay.add({"reward": reward})
    assert replay.sample(4).items["reward"].dtype == np.float32


def test_an_integer_that_no_float_holds_is_not_rounded():
    replay = asyncrl.Replay(10, alpha=0, seed=0)
    replay.add(2**60 + 1)
    replay.add(0.5)
    assert [np.array(one).item() for one in replay.sample(2).items] == [2**60 + 1, 0.5]


@pytest.mark.parametrize(
    ("listing", "files", "limit"),
    [
        ("0::/", {"memory.max": "1000\n"}, 1000),
        ("0::/job/step", {"job/memory.max": "2000", "job/step/memory.max": "max"}, 2000),
        ("5:cpu:/\n4:memory:/docker/a1", {"memory/memory.limit_in_bytes": "3000"}, 3000),
        ("0::/", {"memory.max": "max"}, None),
    ],
)
def test_the_default_bound_is_the_containers_memory(tmp_path, listing, files, limit):
    for name, text in (files | {"own": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    machines = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert usable_memory(tmp_path, tmp_path / "own") == (limit or machines)
    assert asyncrl.Replay(1).max_bytes == usable_memory()


@pytest.mark.parametrize("pair", [(np.int8(1), np.uint8(200)), (1, np.uint64(2**63 + 5))])
def test_an_unsigned_number_does_not_wrap(pair):
    replay = asyncrl.Replay(2, alpha=0)
    for number in pair:
        replay.add(number)
    assert list(map(int, replay.sample(2).items)) == list(map(int, pair))
