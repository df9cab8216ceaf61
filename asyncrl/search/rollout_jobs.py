"""A rollout search whose games are played by worker processes, as jobs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from asyncrl.client.jobs import JobsHandle
from asyncrl.nests.nest import Nest
from asyncrl.search.rollout_search import (
    Candidate,
    Estimates,
    Game,
    Policy,
    Value,
    check_options,
    rollouts,
)


class _Job(NamedTuple):
    """One job: some games of one candidate."""

    state: Nest
    forced: list[tuple[int, Nest]]
    seed: int
    options: dict[str, Any]


async def spread_rollouts(
    jobs: JobsHandle,
    game: Game,
    state: Any,
    candidates: Sequence[Candidate],
    rng: np.random.Generator,
    *,
    copies: int = 16,
    copies_per_job: int = 16,
    timeout: float | None = None,
    depth: int = 3,
    temperature: float = 1.0,
    top_p: float = 1.0,
    accumulate: float = 0.0,
    mix: float = 0.0,
) -> Estimates:
    """Like `rollouts`, but workers that call `work_rollouts` play the games."""
    check_options(copies, depth, temperature, top_p, accumulate, mix)
    if copies_per_job < 1:
        raise ValueError(f"out of range: {copies_per_job=}")
    options = {"depth": depth, "temperature": temperature, "top_p": top_p}
    options |= {"accumulate": accumulate, "mix": mix}
    packed = game.pack(state) if hasattr(game, "pack") else state
    shares = [min(copies_per_job, copies - done) for done in range(0, copies, copies_per_job)]
    tasks = [
        _Job(packed, list(forced.items()), int(rng.integers(1 << 62)), options | {"copies": share})
        for forced in candidates
        for share in shares
    ]
    results = await jobs.map(map(tuple, tasks), timeout=timeout)
    seconds: Counter[str] = Counter()
    for _, spent in results:
        seconds.update(spent)
    players = len(results[0][0]) if results else 0
    values = np.reshape([mean for mean, _ in results], (len(candidates), len(shares), players))
    return Estimates(np.average(values, axis=1, weights=shares), dict(seconds))


async def work_rollouts(
    jobs: JobsHandle,
    game: Game,
    policy: Policy,
    *,
    value: Value | None = None,
    policy_samples: bool = False,
    concurrency: int = 4,
) -> NoReturn:
    """Play the jobs of `spread_rollouts`, `concurrency` at a time, until cancelled."""

    async def play(task: tuple[Any, ...]) -> Nest:
        job = _Job(*task)
        estimates = await rollouts(
            game,
            game.unpack(job.state) if hasattr(game, "unpack") else job.state,
            [dict(job.forced)],
            policy,
            np.random.default_rng(job.seed),
            value=value,
            policy_samples=policy_samples,
            **job.options,
        )
        return estimates.values[0], estimates.seconds

    await jobs.work(play, concurrency)
