"""What counts as a stall, and as a stuck run, from worked numbers."""

import pytest

from asyncrl.run.coordinator.stalls import Signs, StallRules, WorkerSigns


def after(seconds, signs_at):
    """Whether each stall has the run stuck, after a check in each second."""
    rules = StallRules(30)
    for now in range(seconds + 1):
        stalls = rules.check(now, signs_at(now))
    return {subject: stall.is_stuck for subject, stall in stalls.items()}


def reporting(now, **signs):
    return {"w": WorkerSigns(reports=now, **signs)}


CASES = {
    "all is well": (lambda t: Signs(steps=t, workers=reporting(t)), {}),
    "no worker has come": (lambda t: Signs(), {}),
    "paused": (lambda t: Signs(workers=reporting(0), is_paused=True), {}),
    "long games on a local model": (
        lambda t: Signs(local_model_seconds=t, workers=reporting(t)),
        {},
    ),
    "a deadlock": (lambda t: Signs(workers=reporting(t)), {"the run": True}),
    "the only worker is held up": (lambda t: Signs(workers=reporting(0)), {"a worker": True}),
    "one of two is held up": (
        lambda t: Signs(steps=t, workers=reporting(t) | {"x": WorkerSigns()}),
        {"a worker": False},
    ),
    "actors hang beside a learner that goes on": (
        lambda t: Signs(updates=t, workers=reporting(t, stuck_actors="here")),
        {"an actor": True},
    ),
    "a long update": (
        lambda t: Signs(workers=reporting(t), learner_is_busy=True),
        {"the learner": False},
    ),
    "a long evaluation": (
        lambda t: Signs(steps=t, workers=reporting(t), episodes_to_evaluate=3),
        {"the evaluation": False},
    ),
}


@pytest.mark.parametrize(("signs_at", "stalls"), CASES.values(), ids=CASES)
def test_a_run_is_stuck_only_when_it_cannot_go_on(signs_at, stalls):
    assert after(31, signs_at) == stalls


def test_nothing_has_stalled_before_its_time():
    assert after(30, lambda t: Signs(workers=reporting(0), episodes_to_evaluate=1)) == {}


def test_a_learner_has_the_run_stuck_after_ten_times_as_long():
    assert after(301, lambda t: Signs(learner_is_busy=True)) == {"the learner": True}


def test_updates_that_always_take_a_minute_stall_only_the_first_time():
    def slow(now):
        return Signs(updates=now // 60, learner_is_busy=True)

    assert [after(seconds, slow) for seconds in (59, 119, 599)] == [{"the learner": False}, {}, {}]
