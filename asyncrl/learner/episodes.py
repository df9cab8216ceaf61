"""Episodes as jobs: each has its own parameters, and all run on one version."""

import os
import socket
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

from asyncrl.client.client import Client
from asyncrl.client.model import ModelHandle
from asyncrl.nests.nest import Nest
from asyncrl.reports import Means

Play: TypeAlias = Callable[[ModelHandle, int, Nest], Awaitable[tuple[Nest, Mapping[str, Any]]]]
"""`play(model, number, parameters)` returns the episode's experience and its metrics."""


@dataclass(frozen=True)
class Episode:
    number: int
    parameters: Nest
    version: int
    experience: Nest
    metrics: dict[str, Any]
    worker: str | int


async def run_episodes(
    client: Client,
    key: str,
    parameters: Iterable[Nest],
    *,
    first: int = 0,
    name: str = "episodes",
    timeout: float | None = None,
) -> list[Episode]:
    """Have `work_episodes` play one episode for each of `parameters`, on the key's newest version.

    They are numbered from `first`, and come back in order.
    """
    async with client.model(key).pinned() as model:
        assert model.version is not None
        numbered = list(enumerate(parameters, first))
        tasks = [(key, model.version, *pair) for pair in numbered]
        results = await client.jobs(name).map(tasks, timeout=timeout)
    return [
        Episode(number, given, model.version, *result)
        for (number, given), result in zip(numbered, results, strict=True)
    ]


async def work_episodes(
    client: Client,
    play: Play,
    concurrency: int = 1,
    *,
    name: str = "episodes",
    worker: str | int | None = None,
) -> NoReturn:
    """Play the episodes of `run_episodes`, until cancelled. `worker` is HOST:PID by default."""
    who = f"{socket.gethostname()}:{os.getpid()}" if worker is None else worker

    async def handle(task: Nest) -> Nest:
        key, version, number, parameters = task
        async with client.model(key).pinned(version) as model:
            experience, metrics = await play(model, number, parameters)
        return experience, dict(metrics), who

    await client.jobs(name).work(handle, concurrency)


def mean_metrics(episodes: Iterable[Episode]) -> dict[str, float | str]:
    """The mean of each metric, ignoring NaN. A metric that is always NaN is left out."""
    means = Means()
    for episode in episodes:
        means.add(episode.metrics)
    return means.take_means()
