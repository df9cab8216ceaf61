"""Restoring the objects that a learner keeps."""

import collections

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl.learner.kept import Kept, restore, state_of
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


def trainer(rate, schedule, decay=0.0):
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)], rate, weight_decay=decay)
    scheduler = schedule(optimizer)
    return optimizer, scheduler, [Kept("optimizer", optimizer), Kept("scheduler", scheduler)]


def rates(optimizer, scheduler, steps):
    found = []
    for _ in range(steps):
        found.append(float(optimizer.param_groups[0]["lr"]))
        optimizer.step()
        scheduler.step()
    return found


schedules = torch.optim.lr_scheduler
SCHEDULES = {
    "constant": lambda optimizer: schedules.LambdaLR(optimizer, lambda step: 1),
    "halving": lambda optimizer: schedules.StepLR(optimizer, 2, gamma=0.5),
    "warm-up from zero": lambda optimizer: schedules.LambdaLR(optimizer, lambda step: step / 10),
    "cosine": lambda optimizer: schedules.CosineAnnealingLR(optimizer, 20),
}


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
@pytest.mark.parametrize("new_rate", [0.1, 0.003])
def test_a_resume_keeps_the_schedules_place_and_takes_a_new_learning_rate(schedule, new_rate):
    *first, kept = trainer(0.1, schedule)
    rates(*first, steps=5)
    saved = snapshot([one.state() for one in kept])
    *resumed, kept = trainer(new_rate, schedule, decay=0.25)
    for one, state in zip(kept, saved, strict=True):
        one.restore(state, lambda: "cpu")
    *unbroken, _ = trainer(new_rate, schedule)
    assert rates(*resumed, steps=5) == pytest.approx(rates(*unbroken, steps=10)[5:])
    assert resumed[0].param_groups[0]["weight_decay"] == 0.25


def test_a_rate_that_the_learner_has_lowered_by_hand_is_restored():
    first, resumed = (torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1) for _ in "ab")
    kept = Kept("optimizer", first)
    first.param_groups[0]["lr"] = 0.02
    Kept("optimizer", resumed).restore(snapshot(kept.state()), lambda: "cpu")
    assert resumed.param_groups[0]["lr"] == 0.02
