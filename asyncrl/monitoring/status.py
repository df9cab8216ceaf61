"""What a server is doing, from two readings of its totals, and what holds it back."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Mapping
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from asyncrl.agent import names
from asyncrl.client.client import Client, router_of
from asyncrl.log import printable
from asyncrl.monitoring.bottleneck import Observed, WorkerTime, bottleneck, busy_shares
from asyncrl.monitoring.terminal import describe

_WINDOW_SECONDS = 2.0
_MOST_WINDOWS = 5  # to wait for a report from workers whose loops are held up
_KEY_COLUMNS = {
    "version": "version",
    "calls_per_second": "calls/s",
    "mean_batch": "batch",
    "max_batch": "max",
    "queue_wait_ms": "wait ms",
    "forward_ms": "forward ms",
}


async def read(client: Client) -> dict[str, Any]:
    stats = await client.stats()
    serves_run = names.STATUS in router_of(client).entries
    return stats | {"run": await client.call(names.STATUS) if serves_run else None}


async def statuses(client: Client) -> AsyncIterator[dict[str, Any]]:
    before = await read(client)
    while True:
        for _ in range(_MOST_WINDOWS):
            await asyncio.sleep(_WINDOW_SECONDS)
            after = await read(client)
            if not _workers_are_silent(before, after):
                break
        yield compare(before, after)
        before = after


def compare(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    if after["seconds"] <= before["seconds"]:  # The server has restarted.
        before = {"seconds": 0, "keys": {}, "queues": {}, "run": None}
    seconds, run = after["seconds"] - before["seconds"], after["run"] or {}
    keys = {
        name: _key_rates(before["keys"].get(name, {}), totals, seconds)
        for name, totals in after["keys"].items()
    }
    status = {name: after[name] for name in ("address", "clients", "queues", "replays", "jobs")}
    status |= {"keys": keys, "workers": run.get("workers"), "progress": run.get("progress")}
    status |= {"lag": run.get("lag"), "learner": run.get("learner")}
    seen = _observe(before, after, keys)
    return status | {"busy": busy_shares(seen), "bottleneck": _missing(run) or bottleneck(seen)}


def render(status: dict[str, Any]) -> Group:
    table = Table("key", *_KEY_COLUMNS.values(), box=None, pad_edge=False)
    for name, key in status["keys"].items():
        cells = (f"{key[c]:,.{2 if c.endswith('_ms') else 0}f}" for c in _KEY_COLUMNS)
        table.add_row(Text(_one_line(name)), *cells)
    lines = [f"{status['address']}  {status['clients']} clients"]
    if status["progress"]:
        lag = "" if status["lag"] is None else f"  lag {status['lag']:.1f} versions"
        lines += [describe(status["progress"]), f"{status['workers']} workers{lag}"]
    for kind in ("queue", "replay"):
        fills = status[f"{kind}s"].items()
        lines += [f"{kind} {name}: {one['size']:,} of {one['capacity']:,}" for name, one in fills]
    for name, jobs in status["jobs"].items():
        lines.append(f"jobs {name}: {jobs['waiting']:,} waiting, {jobs['leased']:,} leased")
    shares = (f"{part} {share:.0%}" for part, share in status["busy"].items())
    lines.append(f"busy: {', '.join(shares)}")
    return Group(*(Text(_one_line(line)) for line in lines), table, Text(status["bottleneck"]))


def _observe(before: dict[str, Any], after: dict[str, Any], keys: dict[str, Any]) -> Observed:
    spent = _growth(_totals(before), _totals(after))
    loop_seconds = after["loop_seconds"] - before.get("loop_seconds", 0)
    server_seconds = max(loop_seconds, spent.get("server_tasks", 0))
    seen = Observed(
        server=server_seconds / (after["seconds"] - before["seconds"]),
        keys=keys,
        cramped_queue=_cramped_queue(before["queues"], after["queues"]),
    )
    if not after["run"]:
        return seen
    env_mode = after["run"]["env_mode"]
    learner = spent.get("learner_busy", 0) / (spent.get("learner_samples") or 1)
    roles = {role: _worker_time(own) for role, own in _played(before, after).items()}
    worker = roles.pop("play", WorkerTime())
    return dataclasses.replace(seen, worker=worker, roles=roles, learner=learner, env_mode=env_mode)


def _totals(reading: dict[str, Any]) -> dict[str, float]:
    return (reading["run"] or {}).get("totals", {})


def _growth(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, float]:
    return {name: value - before.get(name, 0) for name, value in after.items()}


def _played(before: dict[str, Any], after: dict[str, Any]) -> dict[str, dict[str, float]]:
    """The seconds that each role's workers reported between the readings."""
    earlier = _seconds_by_role(before)
    later = _seconds_by_role(after)
    return {role: _growth(earlier.get(role, {}), own) for role, own in later.items()}


def _seconds_by_role(reading: dict[str, Any]) -> dict[str, dict[str, float]]:
    roles = (reading["run"] or {}).get("roles", [])
    return {entry["role"]: entry["seconds"] for entry in roles}


def _worker_time(seconds: dict[str, float]) -> WorkerTime:
    wall = seconds.get("wall") or 1
    fields = dataclasses.fields(WorkerTime)
    return WorkerTime(**{field.name: seconds[field.name] / wall for field in fields})


def _workers_are_silent(before: dict[str, Any], after: dict[str, Any]) -> bool:
    if not (after["run"] and after["run"]["workers"]):
        return False
    played = _played(before, after)
    awaited = [played["play"]] if "play" in played else played.values()
    return not any(seconds.get("wall") for seconds in awaited)


def _cramped_queue(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    for name, queue in [*after.items(), *before.items()]:
        if queue["waiting_puts"] and queue["waiting_gets"]:
            return name
    return None


def _missing(run: dict[str, Any]) -> str | None:
    if run and not run["workers"]:
        return "No worker is playing; start some with `asyncrl rollout --workers N`."
    if run.get("learner") == "absent":
        return "No learner has joined; start one with `asyncrl learn`."
    return None


def _key_rates(before: dict[str, Any], after: dict[str, Any], seconds: float) -> dict[str, Any]:
    totals = ("rows", "batches", "forward_seconds", "wait_seconds")
    rows, batches, forward, waited = (after[name] - before.get(name, 0) for name in totals)
    return {
        "version": after["version"],
        "calls_per_second": rows / seconds,
        "mean_batch": rows / (batches or 1),
        "max_batch": after["max_batch"],
        "queue_wait_ms": 1000 * waited / (rows or 1),
        "forward_ms": 1000 * forward / (batches or 1),
        "busy": forward / seconds,
    }


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
