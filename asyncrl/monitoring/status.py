"""What a server is doing, from two readings of its totals, and what holds it back."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator

import msgspec

from asyncrl import names
from asyncrl.client.client import Client
from asyncrl.monitoring.bottleneck import Observed, bottleneck, busy_shares
from asyncrl.monitoring.records import KeyRates, Load, Reading, RunStatus, Status
from asyncrl.monitoring.stalls import stalls_of
from asyncrl.protocol.stats import KeyStats
from asyncrl.reports import WorkerSeconds

_WINDOW_SECONDS = 2.0
_MOST_WINDOWS = 5  # to wait for a report from workers whose loops are held up


async def read(client: Client) -> Reading:
    stats = await client.stats()
    run = await client.call(names.STATUS) if client.serves(names.STATUS) else None
    return msgspec.convert(stats | {"run": run}, Reading)


async def statuses(client: Client) -> AsyncIterator[Status]:
    before = await read(client)
    while True:
        for _ in range(_MOST_WINDOWS):
            await asyncio.sleep(_WINDOW_SECONDS)
            after = await read(client)
            if not _workers_are_silent(before, after):
                break
        yield compare(before, after)
        before = after


def compare(before: Reading, after: Reading) -> Status:
    if after.seconds <= before.seconds:  # The server has restarted.
        before = msgspec.structs.replace(
            before, seconds=0.0, loop_seconds=0.0, keys={}, queues={}, run=None
        )
    seconds = after.seconds - before.seconds
    keys = {
        name: _key_rates(before.keys.get(name), totals, seconds)
        for name, totals in after.keys.items()
    }
    seen = _observe(before, after, keys)
    run = after.run
    stalls = stalls_of(after)
    stuck = " ".join(stall.text for stall in stalls if stall.is_stuck)
    return Status(
        address=after.address,
        clients=after.clients,
        queues=after.queues,
        replays=after.replays,
        jobs=after.jobs,
        keys=keys,
        workers=run.workers if run else None,
        progress=run.progress if run else None,
        lag=run.lag if run else None,
        learner=run.learner if run else None,
        busy=busy_shares(seen),
        stalls=[stall.text for stall in stalls],
        bottleneck=stuck or _missing_role(run) or bottleneck(seen),
    )


def _observe(before: Reading, after: Reading, keys: dict[str, KeyRates]) -> Observed:
    earlier = _load(before)
    later = _load(after)
    loop_seconds = after.loop_seconds - before.loop_seconds
    task_seconds = later.server_tasks - earlier.server_tasks
    seen = Observed(
        server=max(loop_seconds, task_seconds) / (after.seconds - before.seconds),
        keys=keys,
        cramped_queue=_cramped_queue(before, after),
    )
    if not after.run:
        return seen
    samples = later.learner_samples - earlier.learner_samples
    learner = (later.learner_busy - earlier.learner_busy) / (samples or 1)
    played = _played(before, after)
    roles = {role: spent.scaled(1 / (spent.wall or 1)) for role, spent in played.items()}
    worker = roles.pop("play", WorkerSeconds())
    return dataclasses.replace(
        seen, worker=worker, roles=roles, learner=learner, env_mode=after.run.env_mode
    )


def _load(reading: Reading) -> Load:
    return reading.run.load if reading.run else Load()


def _played(before: Reading, after: Reading) -> dict[str, WorkerSeconds]:
    """The seconds that each role's workers reported between the readings."""
    earlier = _load(before).roles
    return {
        role: seconds - earlier.get(role, WorkerSeconds())
        for role, seconds in _load(after).roles.items()
    }


def _workers_are_silent(before: Reading, after: Reading) -> bool:
    if not (after.run and after.run.workers) or after.run.stalls:
        return False
    played = _played(before, after)
    awaited = [played["play"]] if "play" in played else played.values()
    return not any(seconds.wall for seconds in awaited)


def _cramped_queue(before: Reading, after: Reading) -> str | None:
    for name, queue in [*after.queues.items(), *before.queues.items()]:
        if queue.waiting_puts and queue.waiting_gets:
            return name
    return None


def _missing_role(run: RunStatus | None) -> str | None:
    if run and not run.workers:
        return "No worker is playing; start some with `asyncrl rollout --workers N`."
    if run and run.learner == "absent":
        return "No learner has joined; start one with `asyncrl learn`."
    return None


def _key_rates(before: KeyStats | None, after: KeyStats, seconds: float) -> KeyRates:
    rows = after.rows - (before.rows if before else 0)
    batches = after.batches - (before.batches if before else 0)
    forward = after.forward_seconds - (before.forward_seconds if before else 0)
    waited = after.wait_seconds - (before.wait_seconds if before else 0)
    return KeyRates(
        version=after.version,
        calls_per_second=rows / seconds,
        mean_batch=rows / (batches or 1),
        max_batch=after.max_batch,
        queue_wait_ms=1000 * waited / (rows or 1),
        forward_ms=1000 * forward / (batches or 1),
        busy=forward / seconds,
        batches_per_second=batches / seconds,
        latency_ms=1000 * (waited / (rows or 1) + forward / (batches or 1)),
        device=after.device,
        pasts=after.pasts,
        past_bytes=after.past_bytes,
        max_past_bytes=after.max_past_bytes,
    )
