"""Restoring the objects that a learner keeps."""

import collections

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl.agent.kept import restore, state_of
from asyncrl.nests.nest import snapshot

Pair = collections.namedtuple("Pair", "left right")


def resume(before, after):
    restore("kept", after, snapshot(state_of("kept", before)), lambda: "cpu")


def test_tensors_are_restored_in_place_so_that_an_optimiser_still_holds_them():
    bare, inner = torch.zeros((), requires_grad=True), torch.zeros(2, requires_grad=True)
    kept = {"pair": Pair(inner, 0)}
    resume(torch.tensor(-3.0), bare)
    resume({"pair": Pair(torch.ones(2), 5), "new": "x"}, kept)
    assert kept["pair"].left is inner
    assert (bare.item(), inner.tolist(), kept["pair"].right, kept["new"]) == (-3, [1, 1], 5, "x")


def test_places_that_began_as_one_array_get_their_own_values():
    kept = [np.zeros(2)] * 3
    resume([np.ones(2), np.full(2, 2.0), np.arange(3)], kept)
    assert [array.tolist() for array in kept] == [[1, 1], [2, 2], [0, 1, 2]]


def test_a_tensor_of_another_shape_is_refused():
    with pytest.raises(asyncrl.CheckpointError, match=r"shape \(1,\), not .* shape \(3,\)"):
        resume(torch.ones(1), torch.ones(3))
