"""Which part `status` names, from worked numbers, and the clocks that give such numbers."""

import asyncio
import dataclasses
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from asyncrl.concurrency.busy import TaskClock, runnable_seconds
from asyncrl.monitoring import status
from asyncrl.monitoring.bottleneck import Observed, bottleneck, busy_shares
from asyncrl.monitoring.records import KeyRates, Load, Reading, RunStatus
from asyncrl.protocol.stats import QueueStats, StoreStats
from asyncrl.reports import WorkerSeconds
from asyncrl.run.coordinator.progress import Progress


def observed(model=0.1, batch=8, server=0.1, learner=0.1, mode="inline", queue=None, **worker):
    key = KeyRates(
        version=0,
        calls_per_second=100,
        mean_batch=batch,
        max_batch=64,
        queue_wait_ms=0,
        forward_ms=0,
        busy=model,
    )
    rest = {"learner": learner, "cramped_queue": queue, "env_mode": mode}
    return Observed(server, {"policy": key}, WorkerSeconds(**worker), **rest)


def with_local_model(**worker):
    return dataclasses.replace(observed(model=0.0), worker=WorkerSeconds(**worker))


CASES = {
    # Profiled: the worker used 0.71 of a core. The learner used 0.35, but seemed busy for longer
    # than either half of the worker.
    "a worker's halves count together": (
        observed(loop=0.71, blocked=0.3, learner=0.55),
        "The actors' code is the bottleneck, busy 71%",
    ),
    # Profiled: the worker's own Python used 0.87, so the actors were waiting for their loop.
    "a wait for a busy loop is not the environment's": (
        observed(mode="thread", loop=0.87, threads=0.05, awaited=0.95),
        "The actors' code is the bottleneck, busy 92%",
    ),
    "nor is a wait for a busy interpreter": (
        observed(mode="thread", loop=0.57, threads=0.3, awaited=0.95),
        "The actors' code is the bottleneck, busy 87%",
    ),
    "handing steps to threads is the worker's cost": (
        observed(mode="thread", loop=0.6, blocked=0.2, threads=0.22, awaited=0.36),
        "The actors' code is the bottleneck, busy 82% of the time; raise rollout.workers, or set",
    ),
    "the larger half is named": (
        observed(loop=0.71, blocked=0.5, learner=0.55),
        "The environment is the bottleneck, busy 71% of the time; raise rollout.workers",
    ),
    "an environment waits in its thread": (
        observed(mode="thread", loop=0.3, threads=0.1, awaited=0.85),
        "The environment is the bottleneck, busy 85% of the time; raise rollout.concurrency",
    ),
    "an environment keeps tasks from the interpreter": (
        observed(mode="thread", loop=0.1, tasks=0.9, threads=0.85, awaited=0.6),
        "The environment is the bottleneck, busy 95%",
    ),
    "environments on several cores wait for the learner": (
        observed(mode="thread", loop=0.2, threads=3.0, awaited=0.3, learner=0.95),
        "The learner is the bottleneck, busy 95% of the time; set learner.device",
    ),
    "an inline environment's threads are not the actors'": (
        observed(loop=0.9, blocked=0.8, threads=3.0),
        "The environment is the bottleneck, busy 90%",
    ),
    "actors block": (
        observed(loop=0.05, tasks=0.95),
        "The actors' code is the bottleneck, busy 95%",
    ),
    "a full server makes the others look busy": (
        observed(server=0.93, model=0.97, learner=1.0, loop=0.4),
        "The server's loop is the bottleneck, busy 93%",
    ),
    "a model is busier than the server's loop": (
        observed(server=0.8, model=0.97),
        "The model 'policy' is the bottleneck, busy 97% of the time; raise rollout.concurrency",
    ),
    "its batches are full": (observed(model=0.97, batch=60), "raise its max_batch"),
    "a learner that runs free holds no one back": (
        observed(loop=0.95, learner=1.0),
        "The actors' code is the bottleneck",
    ),
    "nothing is busy": (observed(loop=0.4, learner=0.4), "Round trips are the bottleneck"),
    "both ends of a queue wait": (
        observed(loop=0.4, learner=0.4, queue="unrolls"),
        "limit is the room of the queue 'unrolls'; raise its capacity",
    ),
    "the busiest part waits for room too": (
        observed(loop=0.6, learner=0.4, queue="unrolls"),
        "raise rollout.workers. It also waits for the room of the queue 'unrolls'",
    ),
    "an inline model's time is not the actors'": (
        with_local_model(loop=0.95, blocked=0.2, model=0.6, inline=0.6),
        "The workers' local model is the bottleneck, busy 95%",
    ),
    "an inline model counts with the rest of its worker": (
        with_local_model(loop=0.95, blocked=0.45, model=0.3, inline=0.3),
        "The environment is the bottleneck, busy 95%",
    ),
    "an idle server": (Observed(), "Nothing is busy, and no calls are coming."),
}


@pytest.mark.parametrize("case", CASES)
def test_the_part_that_hardly_waits_is_named(case):
    seen, expected = CASES[case]
    assert expected in bottleneck(seen)


@pytest.mark.parametrize(
    ("seen", "device", "forward_ms", "is_advised"),
    [
        (observed(loop=0.4), "cpu", 0.2, True),
        (observed(server=0.95), "cpu", 0.2, True),
        (observed(loop=0.5, learner=0.6), "cpu", 0.2, True),
        (observed(loop=0.4), "cuda:0", 0.2, False),
        (observed(loop=0.4), "", 0.2, False),
        (observed(model=0.95), "cpu", 20, False),
        (observed(learner=0.95), "cpu", 0.2, False),
        (observed(loop=0.95), "cpu", 0.2, False),
        (observed(mode="thread", loop=0.1, awaited=0.7), "cpu", 0.2, False),
        (with_local_model(loop=0.4, model=0.1, inline=0.1), "cpu", 0.2, False),
        (dataclasses.replace(observed(server=0.95), worker=None), "cpu", 0.2, False),
    ],
)
def test_local_inference_is_advised_where_it_would_help(seen, device, forward_ms, is_advised):
    key = msgspec.structs.replace(seen.keys["policy"], device=device, forward_ms=forward_ms)
    verdict = bottleneck(dataclasses.replace(seen, keys={"policy": key}))
    assert ('rollout.inference = "local"' in verdict) == is_advised


def test_each_part_has_its_share():
    seen = observed(model=1.02, server=0.3, learner=0.4, loop=0.75, blocked=0.25)
    shares = {"server": 0.3, "model": 1.0, "learner": 0.4, "environment": 0.25, "workers": 0.5}
    assert busy_shares(seen) == shares


def reading(seconds, loop_seconds=0.0, env_mode="inline", queues=None, **load):
    load = Load(**load)
    run = RunStatus(
        progress=Progress().figures(0),
        workers=1,
        load=load,
        totals=load.totals(),
        lag=None,
        learner="running",
        env_mode=env_mode,
    )
    empty = {"keys": {}, "replays": {}, "jobs": {}, "store": StoreStats(keys=0, bytes=0)}
    times = {"seconds": seconds, "loop_seconds": loop_seconds}
    return Reading(address="here", clients=1, queues=queues or {}, run=run, **times, **empty)


@pytest.mark.parametrize(("loop", "tasks"), [(1.5, 0.2), (0.2, 1.5)])
def test_the_servers_share_is_by_the_clock_that_saw_more(loop, tasks):
    before = reading(10, server_tasks=3, loop_seconds=4)
    after = reading(12, server_tasks=3 + tasks, loop_seconds=4 + loop)
    assert status.compare(before, after).busy["server"] == 0.75


def test_a_queue_is_the_limit_only_if_both_of_its_ends_wait():
    full, empty, both = (
        QueueStats(size=0, reserved=0, held=0, capacity=1, waiting_puts=puts, waiting_gets=gets)
        for puts, gets in [(3, 0), (0, 1), (3, 1)]
    )
    before = reading(0, queues={"a": full, "b": empty})
    assert "room" not in status.compare(before, reading(2, queues=before.queues)).bottleneck
    after = reading(2, queues={"a": full, "b": both})
    assert "queue 'b'" in status.compare(before, after).bottleneck


def status_after(env_mode="inline", **roles):
    return status.compare(reading(0), reading(2, env_mode=env_mode, roles=roles))


@pytest.mark.parametrize(
    ("play", "search", "named"), [(1.9, 0.1, "The actors' code"), (0.1, 1.9, "The role 'search'")]
)
def test_an_idle_role_does_not_hide_a_busy_one(play, search, named):
    seen = status_after(
        play=WorkerSeconds(wall=2, loop=play), search=WorkerSeconds(wall=2, loop=search)
    )
    assert seen.bottleneck.startswith(f"{named} is the bottleneck, busy 95%")


async def test_status_waits_for_a_worker_whose_loop_is_held_up(monkeypatch):
    played = WorkerSeconds(wall=4.0, env=4.0, blocked=4.0)
    readings = [reading(0), reading(2), reading(4, roles={"play": played})]

    async def read(client):
        return readings.pop(0)

    monkeypatch.setattr(status, "read", read)
    monkeypatch.setattr(status, "_WINDOW_SECONDS", 0)
    assert (await anext(status.statuses(None))).busy["environment"] == 1


async def test_a_task_that_blocks_is_busy_and_one_that_awaits_is_not():
    with TaskClock() as clock:
        await asyncio.sleep(0.3)
        awaiting = clock.seconds
        time.sleep(0.3)
    assert awaiting < 0.15 < clock.seconds - awaiting


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/schedstat"), reason="needs schedstat")
def test_waiting_for_a_core_is_busy():
    def compute_beside_a_rival():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # The rival inherits it.
        program = [sys.executable, "-c", "while True: pass"]
        with subprocess.Popen(program) as rival:
            try:
                started = runnable_seconds()
                end = time.thread_time() + 0.2
                while time.thread_time() < end:
                    pass
                return runnable_seconds() - started
            finally:
                rival.kill()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(compute_beside_a_rival).result() > 0.3
