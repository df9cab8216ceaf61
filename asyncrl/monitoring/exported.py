"""Each figure that a server reports, as a Prometheus metric: its name, type and help text.

A counter only grows while its server runs, and is read with `rate()`. All else is a gauge.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from asyncrl.log import printable
from asyncrl.monitoring.records import Reading


@dataclass(frozen=True)
class Metric:
    name: str
    """The metric's name, without the prefix `asyncrl_`."""
    type: Literal["counter", "gauge"]
    help: str


@dataclass(frozen=True)
class Figure:
    path: str
    """Its place in a reading, without the user's name: `keys.rows` for any key's rows."""
    labels: dict[str, str]
    value: float | None


def _counter(name: str, text: str) -> Metric:
    return Metric(f"{name}_total", "counter", text)


def _gauge(name: str, text: str) -> Metric:
    return Metric(name, "gauge", text)


_LABELS = {"keys": "key", "queues": "queue", "replays": "replay", "jobs": "name"}
"""The parts of a reading that are keyed by users' names, each with the label for that name."""

DECLARED: dict[str, list[Metric]] = {
    "seconds": [_gauge("uptime_seconds", "Time since the server started.")],
    "loop_seconds": [_counter("loop_seconds", "Time that the server's loop was runnable.")],
    "clients": [_gauge("clients", "Clients that have a session.")],
    "store.keys": [_gauge("store_keys", "Values in the store.")],
    "store.bytes": [_gauge("store_bytes", "Size of the values in the store.")],
    "keys.rows": [_counter("key_rows", "Rows that the model has answered.")],
    "keys.batches": [_counter("key_batches", "Batches that the model has answered.")],
    "keys.forward_seconds": [_counter("key_forward_seconds", "Time in forward passes.")],
    "keys.wait_seconds": [_counter("key_wait_seconds", "Wait for a batch, summed over rows.")],
    "keys.waiting_rows": [_gauge("key_waiting_rows", "Rows that wait for a batch.")],
    "keys.busy_seconds_now": [_gauge("key_busy_seconds_now", "Age of the oldest forward pass.")],
    "keys.version": [_gauge("key_version", "Version of the newest weights.")],
    "keys.max_batch": [_gauge("key_max_batch", "Most rows that a batch may have.")],
    "keys.min_batch": [_gauge("key_min_batch", "Rows that a batch waits for.")],
    "keys.max_wait": [_gauge("key_max_wait", "Most seconds that a batch waits for rows.")],
    "keys.inline": [_gauge("key_inline", "1 if its batches run on the server's loop.")],
    "keys.pasts": [_gauge("key_pasts", "Pasts that clients hold.")],
    "keys.past_bytes": [_gauge("key_past_bytes", "Size of the entries that those pasts reach.")],
    "keys.max_past_bytes": [_gauge("key_max_past_bytes", "Most bytes that entries may take.")],
    "queues.size": [_gauge("queue_size", "Items in the queue.")],
    "queues.reserved": [_gauge("queue_reserved", "Items handed out, and not yet confirmed.")],
    "queues.held": [_gauge("queue_held", "Room held by open slots and by taken items.")],
    "queues.capacity": [_gauge("queue_capacity", "Most items that the queue holds.")],
    "queues.waiting_puts": [_gauge("queue_waiting_puts", "Puts that wait for room.")],
    "queues.waiting_gets": [_gauge("queue_waiting_gets", "Gets that wait for items.")],
    "replays.size": [_gauge("replay_size", "Items in the replay.")],
    "replays.capacity": [_gauge("replay_capacity", "Most items that the replay holds.")],
    "replays.bytes": [_gauge("replay_bytes", "Size of the items in the replay.")],
    "replays.inserts": [_counter("replay_inserts", "Items added to the replay.")],
    "replays.samples": [_counter("replay_samples", "Items sampled from the replay.")],
    "replays.waiting_adds": [_gauge("replay_waiting_adds", "Adds that wait for samples.")],
    "replays.waiting_samples": [_gauge("replay_waiting_samples", "Samples that wait for adds.")],
    "jobs.waiting": [_gauge("jobs_waiting", "Tasks that wait for a worker.")],
    "jobs.leased": [_gauge("jobs_leased", "Tasks that a worker has taken.")],
    "run.workers": [_gauge("workers", "Workers that are connected.")],
    "run.lag": [_gauge("lag", "Versions by which the data is behind, as the agent reports it.")],
    "run.progress.env_steps": [_counter("env_steps", "Environment steps of the run.")],
    "run.progress.episodes": [_counter("episodes", "Episodes that have ended.")],
    "run.progress.updates": [_counter("updates", "Updates that the learner has reported.")],
    "run.progress.env_errors": [_counter("env_errors", "Failures of environments.")],
    "run.progress.seconds": [
        _counter("run_seconds", "Time that the run has played, across resumes."),
        _gauge("seconds", "The value of asyncrl_run_seconds_total, under its older name."),
    ],
    "run.progress.steps_per_second": [_gauge("steps_per_second", "Recent rate of steps.")],
    "run.progress.mean_return": [_gauge("mean_return", "Mean return of the last 100 episodes.")],
    "run.progress.version": [_gauge("version", "Version of the run's weights.")],
    "run.totals.worker_wall": [_counter("worker_seconds", "Time played, summed over workers.")],
    "run.totals.worker_cpu": [_counter("worker_cpu_seconds", "CPU time of the workers.")],
    "run.totals.worker_env": [_counter("worker_env_seconds", "Workers' time in environments.")],
    "run.totals.worker_loop": [
        _counter("worker_loop_seconds", "Time that the workers' loops were runnable.")
    ],
    "run.totals.worker_tasks": [_counter("worker_task_seconds", "Workers' time inside tasks.")],
    "run.totals.worker_threads": [
        _counter("worker_thread_seconds", "CPU time of the workers, outside their loops.")
    ],
    "run.totals.worker_blocked": [
        _counter("worker_env_blocked_seconds", "Time that environments held workers' loops up.")
    ],
    "run.totals.worker_awaited": [
        _counter("worker_env_awaited_seconds", "Time that a mean actor awaited its environment.")
    ],
    "run.totals.worker_model": [
        _counter("worker_model_seconds", "Time in forward passes of the workers' own replicas.")
    ],
    "run.totals.worker_inline": [
        _counter("worker_inline_seconds", "Time in forward passes on the workers' loops.")
    ],
    "run.totals.server_tasks": [_counter("task_seconds", "The server's time inside tasks.")],
    "run.totals.learner_samples": [_counter("learner_checks", "Checks of what the learner does.")],
    "run.totals.learner_busy": [_counter("learner_busy_checks", "Checks that found it working.")],
}


def figures(reading: Reading) -> Iterator[Figure]:
    """The numbers in a reading, and those that have no value yet."""
    parts = msgspec.to_builtins(reading)
    if reading.run:
        del parts["run"]["load"]  # The run's `totals` sum it up.
    for part, value in parts.items():
        if part in _LABELS:
            for name, own in value.items():
                yield from _numbers(part, {_LABELS[part]: printable(name)}, own)
        elif value is not None:  # A server without a run.
            yield from _numbers(part, {}, value)


def _numbers(path: str, labels: dict[str, str], value: Any) -> Iterator[Figure]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _numbers(f"{path}.{name}", labels, inner)
    elif value is None or isinstance(value, int | float):
        yield Figure(path, labels, value)


class Collector:
    """One reading, for prometheus_client. Users' names only ever appear as label values."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        families: dict[Metric, Any] = {}
        for figure in figures(self._reading):
            if figure.value is None:
                continue
            for metric in DECLARED.get(figure.path, []):
                if metric not in families:
                    family = CounterMetricFamily if metric.type == "counter" else GaugeMetricFamily
                    name = f"asyncrl_{metric.name}"
                    families[metric] = family(name, metric.help, labels=list(figure.labels))
                families[metric].add_metric(list(figure.labels.values()), figure.value)
        yield from families.values()
