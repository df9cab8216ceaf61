"""A resume with another schedule goes on as if the run had always had that."""

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from asyncrl.learner.kept import Kept
from asyncrl.nests.nest import snapshot

SCHEDULES = {
    "linear": lambda optimizer, end: schedulers.LinearLR(optimizer, 1.0, 0.0, end),
    "cosine": schedulers.CosineAnnealingLR,
    "polynomial": schedulers.PolynomialLR,
    "milestones": lambda optimizer, end: schedulers.MultiStepLR(optimizer, [end + 5]),
    "one cycle": lambda optimizer, end: schedulers.OneCycleLR(optimizer, end / 100, end + 1),
}


def made(schedule, end):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 0.1, momentum=0.9)
    return {"optimizer": optimizer, "scheduler": SCHEDULES[schedule](optimizer, end)}


def rates(steps, optimizer, scheduler):
    found = []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_run_that_is_made_longer_gets_the_longer_schedule(schedule, order):
    first, second = made(schedule, 20), made(schedule, 40)
    before, after = ([Kept(*pair) for pair in run.items()][::order] for run in (first, second))
    rates(20, **first)
    for old, new in zip(before, after, strict=True):
        new.restore(snapshot(old.state()), lambda: "cpu")
    for new in after:
        new.settle()
    assert rates(10, **second) == pytest.approx(rates(30, **made(schedule, 40))[20:])
