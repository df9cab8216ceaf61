"""Deciding whether one key's weights should replace another's."""

import math
import statistics
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from asyncrl.client.client import Client
from asyncrl.client.model import ModelHandle
from asyncrl.concurrency.tasks import all_of
from asyncrl.nests.nest import Nest

Play: TypeAlias = Callable[[ModelHandle, ModelHandle, Nest], Awaitable[float]]
"""`play(model, opponent, task)` returns the score of `model`. Higher is better."""


@dataclass(frozen=True)
class Verdict:
    promoted: bool
    version: int
    """The challenger's version that was judged."""
    challenger_mean: float
    champion_mean: float
    wins: int
    draws: int
    losses: int


async def arena(
    client: Client,
    challenger: str,
    champion: str,
    tasks: Iterable[Nest],
    play: Play | str,
    *,
    margin: float = 0.0,
    timeout: float | None = None,
) -> Verdict:
    """Play each key on each task, and promote the challenger if its mean is over `margin` ahead.

    Both keys are pinned, so the weights that go to `champion` are those that were judged. `play` is
    a function that runs here, or the name of the jobs that `work_arena` works on. A job may take
    `timeout` seconds. A task on which either key scores NaN is left out.
    """
    async with client.model(challenger).pinned() as new, client.model(champion).pinned() as old:
        games = [(*seats, task) for task in tasks for seats in ((new, old), (old, new))]
        if isinstance(play, str):
            jobs = [((a.key, a.version), (b.key, b.version), task) for a, b, task in games]
            scores = await client.jobs(play).map(jobs, timeout=timeout)
        else:
            scores = await all_of(play(*game) for game in games)
        pairs = [(float(a), float(b)) for a, b in zip(scores[::2], scores[1::2], strict=True)]
        pairs = [(a, b) for a, b in pairs if not (math.isnan(a) or math.isnan(b))]
        new_mean = statistics.fmean(a for a, _ in pairs) if pairs else math.nan
        old_mean = statistics.fmean(b for _, b in pairs) if pairs else math.nan
        promoted = new_mean - old_mean > margin
        if promoted:
            weights, _ = await new.weights()
            await client.model(champion).publish(weights)
    assert new.version is not None
    wins = sum(a > b for a, b in pairs)
    losses = sum(a < b for a, b in pairs)
    draws = len(pairs) - wins - losses
    return Verdict(promoted, new.version, new_mean, old_mean, wins, draws, losses)


async def work_arena(client: Client, name: str, play: Play, concurrency: int = 1) -> NoReturn:
    """Play the games of `arena(..., play=name)`, until cancelled."""

    async def handle(job: Nest) -> float:
        (key, version), (other_key, other_version), task = job
        async with (
            client.model(key).pinned(version) as model,
            client.model(other_key).pinned(other_version) as opponent,
        ):
            return await play(model, opponent, task)

    await client.jobs(name).work(handle, concurrency)
