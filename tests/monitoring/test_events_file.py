"""TensorBoard's file, on a disk that fills up."""

import resource

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from asyncrl.monitoring.tensorboard import EventsFile


@pytest.mark.parametrize("lost", [0, 1])
def test_a_record_cut_by_a_full_disk_hides_no_later_one(tmp_path, lost):
    file, limits = EventsFile(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for step in range(3):
        size = sum(path.stat().st_size for path in tmp_path.glob("*/*"))
        try:
            if step == lost:
                resource.setrlimit(resource.RLIMIT_FSIZE, (size + 20, limits[1]))
            file.write({"env_steps": step})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (path,) = tmp_path.glob("*/*")
    events = list(LegacyEventFileLoader(str(path)).Load())
    assert events[0].file_version
    assert {event.step for event in events if event.summary.value} == {0, 1, 2} - {lost}


def test_an_evaluation_stands_at_the_step_of_its_weights(tmp_path):
    line = {"env_steps": 30, "loss": 1.0, "eval_env_steps": 10, "eval_mean_return": 5.0}
    EventsFile(tmp_path).write(line)
    (path,) = tmp_path.rglob("*tfevents*")
    events = EventAccumulator(str(path)).Reload()
    assert [events.Scalars(name)[0].step for name in ("loss", "eval_mean_return")] == [30, 10]
