"""The coordinator's decisions, from worked numbers."""

import pytest

from asyncrl.config.schema import StopTable
from asyncrl.run.coordinator.checkpoints import CheckpointSchedule
from asyncrl.run.coordinator.evaluations import evaluation_is_due
from asyncrl.run.coordinator.metrics import LineMaker
from asyncrl.run.coordinator.progress import Progress
from asyncrl.run.coordinator.stopping import StopRules


def test_seconds_count_from_the_first_step_and_on_across_a_resume():
    progress = Progress(seconds=40.0)
    rules = StopRules(StopTable(seconds=60), progress)
    assert (rules.cause(1000), rules.seconds_left(1000)) == (None, None)
    rules.worker_joined(1000)
    rules.played(1003, seconds=1)
    assert (progress.seconds, rules.seconds_left(1003)) == (41, 19)
    assert (rules.cause(1021.9), rules.cause(1022)) == (None, "seconds")


def test_seconds_count_after_ten_even_if_no_worker_makes_a_step():
    rules = StopRules(StopTable(seconds=5), Progress())
    rules.worker_joined(100)
    rules.worker_joined(108)
    assert (rules.seconds_left(100), rules.cause(114), rules.cause(115)) == (15, None, "seconds")


def test_episodes_count_up_to_the_one_that_reaches_the_mean_of_a_hundred():
    progress = Progress()
    rules = StopRules(StopTable(mean_return=1), progress)
    rules.add_episodes([0] * 50 + [2] * 49)
    assert rules.cause(0) is None
    rules.add_episodes([2, -100, -100])
    assert (rules.cause(0), progress.episodes) == ("mean_return", 100)


@pytest.mark.parametrize(
    ("table", "at_once", "later"),
    [
        (StopTable(), "learner", "learner"),
        (StopTable(env_steps=10), None, "learner"),
        (StopTable(seconds=60), None, None),
    ],
)
def test_after_learn_returns_a_run_ends_when_no_rule_can_hold(table, at_once, later):
    rules = StopRules(table, Progress())
    rules.worker_joined(0)
    rules.played(1, seconds=1)
    assert rules.cause(30) is None
    rules.learner_has_returned = True
    assert (rules.cause(5.9), rules.cause(6)) == (at_once, later)


@pytest.mark.parametrize(("names_best", "best"), [(True, "best"), (False, None)])
def test_a_checkpoint_is_named_best_only_for_a_new_best_training_return(names_best, best):
    progress, names = Progress(), []
    schedule = CheckpointSchedule(60, names_best, progress)
    for now, returns in enumerate([[], [3.0], [3.0], [1.0], [4.0]]):
        progress.recent_returns = returns
        names.append(schedule.begin(now))
    assert names == [None, best, None, None, best]
    assert schedule.seconds_left(14) == 50


def test_an_evaluation_is_due_once_in_each_stretch_of_steps():
    due = [evaluation_is_due(100, n, last_at=130) for n in (130, 199, 200, 950)]
    assert due == [False, False, True, True]
    assert not evaluation_is_due(None, 950, last_at=0)


def test_a_line_has_the_rate_and_the_means_since_the_last_and_no_metric_hides_a_figure():
    progress = Progress(env_steps=1000, seconds=10.0)
    lines = LineMaker(progress)
    progress.env_steps, progress.seconds = 1600, 12.0
    for loss in (1, 2):
        lines.means.add({"loss": loss, "episodes": 7})
    line = lines.next_line(version=3)
    assert (line["steps_per_second"], line["loss"], line["version"]) == (300, 1.5, 3)
    assert (line["episodes"], line["agent_episodes"]) == (0, 7)
    assert "loss" not in lines.next_line(version=3)


def test_a_line_just_after_a_regular_one_has_a_true_rate():
    lines = LineMaker(progress := Progress())
    progress.env_steps, progress.seconds = 1000, 1.0
    lines.next_line(version=1)
    assert lines.next_line(version=1, is_regular=False)["steps_per_second"] == 1000


def test_a_best_checkpoint_that_was_not_written_does_not_count():
    progress = Progress(best_return=1.0, recent_returns=[9.0])
    schedule = CheckpointSchedule(60, names_best=True, progress=progress)
    assert schedule.begin(0) == "best"
    schedule.fail()
    progress.recent_returns = [5.0]
    assert (schedule.begin(60), progress.best_return) == ("best", 5)
