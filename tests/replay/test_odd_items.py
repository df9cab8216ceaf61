"""Items that are unlike the others, and adds that find no memory."""

import tracemalloc
from collections import OrderedDict

import numpy as np
import pytest
from fakes import assert_same

from asyncrl import Replay
from asyncrl.replay import ragged, spans, tree

USUAL = {"obs": np.ones(8, np.float32), "reward": np.float32(1)}


def rows(count):
    return {"obs": np.ones((count, 8), np.float32), "reward": np.ones(count, np.float32)}


def everything(replay):
    """A uniform replay gives each item once, oldest first."""
    return replay.sample(len(replay)).items


@pytest.mark.parametrize(
    "odd",
    [
        USUAL | {"reward": None},
        USUAL | {"obs": np.ones(9, np.float32)},
        USUAL | {"x": 1 << 70},
        "a",
    ],
)
def test_one_odd_item_does_not_repack_the_others(odd):
    count = 400_000  # A tenth of these is more than the 1 MB buffer that msgpack 1.0 takes to pack.
    replay = Replay(count, alpha=0)
    replay.add_many(rows(count))
    tracemalloc.start()
    replay.add(odd)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < replay.nbytes / 10
    small = Replay(3, alpha=0)
    small.add_many(rows(3))
    small.add(odd)
    assert_same(everything(small), [USUAL, USUAL, odd])


@pytest.mark.parametrize("is_ragged", [False, True])
def test_keys_in_another_order_are_stacked(is_ragged):
    replay = Replay(4, alpha=0)
    if is_ragged:
        replay.add("this is evicted")
    replay.add({"a": 1, "b": ({"x": 1.5, "y": 10},)})
    replay.add(OrderedDict(b=({"y": 20, "x": 2.5},), a=2))
    replay.add_episode({"b": ({"y": [30, 40], "x": [3.5, 4.5]},), "a": [3, 4]})
    a = np.arange(1, 5)
    assert_same(everything(replay), {"a": a, "b": ({"x": a + 0.5, "y": 10 * a},)})
    windows = replay.sample(4, window=(0, 1)).items
    assert windows["b"][0]["y"].tolist() == [[10, 0], [20, 0], [30, 40], [40, 0]]
    assert bool(replay.state_dict()["packed"]) == is_ragged


def test_items_outlive_the_memory_that_their_evicted_neighbours_give_back():
    replay = Replay(50, alpha=0)
    kept = []
    for number in range(1, 140):
        kept.append(np.full(300_001 + (number == 70), number, np.uint8))
        replay.add(kept[-1])
        if number % 10 == 0:
            assert all(map(np.array_equal, everything(replay), kept[-50:]))


def test_items_that_max_bytes_evicted_are_not_drawn():
    replay = Replay(100, alpha=1, max_bytes=1000)
    replay.add_many(np.arange(100), 5)
    replay.add(bytes(900), 1)
    assert replay.sample(61, min_size=1).ids.tolist() == [100, *np.arange(88, 100).repeat(5)]


def test_a_replay_of_empty_items_is_restored():
    replay = Replay(4)
    replay.add(np.zeros(0))
    restored = Replay(4)
    restored.load_state_dict(replay.state_dict())
    assert restored.sample(1).items.shape == (1, 0)


def fail_after(monkeypatch, owner, name, calls):
    real = getattr(owner, name)
    left = iter(range(calls))

    def failing(*args, **kwargs):
        if next(left, None) is None:
            raise MemoryError
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)


def mixed_state():
    other = Replay(9)
    other.add_many(rows(2))
    state = other.state_dict()
    return state | {"batches": [rows(1), np.zeros(1)]}


@pytest.mark.parametrize(
    ("owner", "name", "calls", "add"),
    [
        (ragged, "pack", 2, lambda replay: replay.add_many(np.zeros(4))),
        (ragged, "pack", 0, lambda replay: replay.add_state(mixed_state())),
        (np, "arange", 0, lambda replay: replay.add_many(rows(2))),
        (spans.np, "zeros", 0, lambda replay: replay.add_episode(rows(2))),
    ],
)
def test_an_add_that_finds_no_memory_changes_nothing(monkeypatch, owner, name, calls, add):
    replay = Replay(30)
    for _ in range(15):  # As many episodes as there is room for at first.
        replay.add_episode(rows(2), [1, 2])
    before = replay.state_dict()
    with monkeypatch.context() as patch:
        fail_after(patch, owner, name, calls)
        with pytest.raises(MemoryError):
            add(replay)
    assert_same(replay.state_dict(), before)


def test_a_sample_that_finds_no_memory_loses_no_priority(monkeypatch):
    replay = Replay(5000, alpha=1)
    replay.add_many(np.arange(5000), np.arange(5000) == 4321)
    with monkeypatch.context() as patch:
        fail_after(patch, tree.np, "dot", 0)
        with pytest.raises(MemoryError):
            replay.sample(3)
    assert replay.sample(3).items.tolist() == [4321] * 3


@pytest.mark.parametrize("widths", [(2, 2), (2, 3)])
def test_windows_of_ragged_steps_are_blank_past_their_episode(widths):
    replay = Replay(8, alpha=0)
    for width, names in zip(widths, ([b"a", b"bb"], [b"ccc", b"d\0"]), strict=True):
        replay.add_episode({"name": names, "seen": np.full((2, width), 7)})
    items = replay.sample(4, window=(0, 1)).items
    if widths[0] == widths[1]:
        items = [{key: column[row] for key, column in items.items()} for row in range(4)]
    names = [[b"a", b"bb"], [b"bb", ""], [b"ccc", b"d\0"], [b"d\0", ""]]
    assert [window["name"].tolist() for window in items] == names
    assert [window["seen"][:, 0].tolist() for window in items] == [[7, 7], [7, 0]] * 2
