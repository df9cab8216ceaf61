"""Several ranks compute what one learner does, however its batch is cut."""

import contextlib
import os
import sys

import numpy as np
import pytest
import shards
import torch
from commands import Command

import asyncrl
from asyncrl.agents.nn.losses import dealt
from asyncrl.agents.nn.ranks import ALONE, Shard
from asyncrl.agents.ppo.unrolls import group_sizes
from asyncrl.run.roles.distributed import backend_for


def test_one_two_and_three_ranks_give_the_same_weights_and_normalisers(tmp_path):
    options = {"program": [sys.executable], "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(Command(shards.__file__, tmp_path, rank, **options))
            for rank in range(3)
        ]
        alone = {case: shards.trained(case, ALONE) for case in shards.CASES}
        for rank in ranks:
            rank.ends_with(0)
    assert 1 < alone["ppo with a limit on KL"]["steps"].max() < alone["ppo"]["steps"].min()
    for count in (2, 3):
        first, *others = (torch.load(tmp_path / f"{rank}-of-{count}.pt") for rank in range(count))
        torch.testing.assert_close(first, alone, rtol=1e-4, atol=2e-5)
        for other in others:  # Even a difference in the last digit would grow.
            torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [2, 3, 4, 5])
def test_an_item_is_about_one_ranks_share_of_a_batch(ranks):
    for actors in group_sizes(asyncrl.load_config("cartpole"), 64, 1, ranks):
        assert actors == pytest.approx(64 / ranks, abs=1)


def test_a_minibatch_takes_about_as_many_rows_of_each_rank_and_epochs_differ():
    rng = np.random.default_rng(0)
    epochs = [[rows for rows, _ in dealt(Shard(250, 250, 1000), 7, rng, shards.CPU)] for _ in "ab"]
    for parts in epochs:
        assert sorted(torch.cat(parts).tolist()) == list(range(250))
        assert {len(part) for part in parts} <= {35, 36, 37}
    assert len(set(epochs[0][0].tolist()) & set(epochs[1][0].tolist())) < 15


@pytest.mark.parametrize(
    ("cards", "has_nccl"),
    [(["a", "b"], True), (["a", "b", "a"], False), (["a", None], False), ([None, None], False)],
)
def test_nccl_is_for_ranks_that_each_have_a_card(monkeypatch, cards, has_nccl):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert ("nccl" in backend_for(cards)) == has_nccl
