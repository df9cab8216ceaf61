"""What a server is doing, from two readings of its totals, and what holds it back."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from asyncrl.agent import names
from asyncrl.client.client import Client, router_of
from asyncrl.log import printable
from asyncrl.monitoring.terminal import describe

_WINDOW_SECONDS = 2.0
_BUSY = 0.5  # of the time, below which nothing counts as the bottleneck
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
        await asyncio.sleep(_WINDOW_SECONDS)
        after = await read(client)
        yield compare(before, after)
        before = after


def compare(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    if after["seconds"] <= before["seconds"]:  # The server has restarted.
        before = {"seconds": 0, "keys": {}, "run": None}
    seconds, run = after["seconds"] - before["seconds"], after["run"] or {}
    keys = {
        name: _key_rates(before["keys"].get(name, {}), totals, seconds)
        for name, totals in after["keys"].items()
    }
    status = {name: after[name] for name in ("address", "clients", "queues", "replays", "jobs")}
    status |= {"keys": keys, "workers": run.get("workers"), "progress": run.get("progress")}
    status |= {"lag": run.get("lag"), "learner": run.get("learner")}
    busy = {"model": max((key["busy"] for key in keys.values()), default=0.0)}
    if run:
        earlier = (before["run"] or {}).get("totals", {})
        spent = {name: value - earlier.get(name, 0) for name, value in run["totals"].items()}
        wall = spent.get("worker_wall") or 1
        busy["learner"] = spent.get("learner_busy", 0) / (spent.get("learner_samples") or 1)
        busy["environment"] = spent.get("worker_env", 0) / wall
        busy["workers"] = max(0.0, spent.get("worker_cpu", 0) / wall - busy["environment"])
    return status | {"busy": busy, "bottleneck": bottleneck(busy, keys, run)}


def bottleneck(busy: dict[str, float], keys: dict[str, Any], run: dict[str, Any]) -> str:
    if run and not run["workers"]:
        return "No worker is playing; start some with `asyncrl rollout --workers N`."
    if run.get("learner") == "absent":
        return "No learner has joined; start one with `asyncrl learn`."
    part = max(busy, key=busy.__getitem__)
    share = f"{min(busy[part], 1):.0%}"
    if part in ("environment", "workers") and busy["environment"] + busy["workers"] >= _BUSY:
        if part == "workers":
            return f"The actors' code is the bottleneck, at {share}; raise rollout.workers."
        fix = 'rollout.workers, or set env.mode = "thread" if it waits'
        fix = fix if run["env_mode"] == "inline" else "rollout.concurrency"
        return f"The environment is the bottleneck, at {share} of the actors' time; raise {fix}."
    if busy[part] < _BUSY:
        if not any(key["calls_per_second"] for key in keys.values()):
            return "Nothing is busy, and no calls are coming."
        return "Round trips are the bottleneck, since nothing is busy; raise rollout.concurrency."
    if part == "learner":
        return (
            f"The learner is the bottleneck, busy {share} of the time; "
            "set learner.device to a GPU, or raise learner.threads."
        )
    name = max(keys, key=lambda name: keys[name]["busy"])
    full = keys[name]["mean_batch"] > 0.8 * keys[name]["max_batch"]
    return (
        f"The model {name!r} is the bottleneck, busy {share} of the time; raise "
        f"{'its max_batch' if full else 'rollout.concurrency'} for larger batches, "
        "set server.device to a GPU, or add a replica."
    )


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
    return Group(*(Text(_one_line(line)) for line in lines), table, Text(status["bottleneck"]))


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
