"""Playing evaluation episodes, which enter neither the training data nor its counters."""

import asyncio
import contextlib
import dataclasses
import math
import statistics
from collections.abc import AsyncIterator, Mapping
from typing import NoReturn

import msgspec

from asyncrl import names
from asyncrl.client.client import Client
from asyncrl.concurrency.tasks import all_of
from asyncrl.config import arguments
from asyncrl.config.agents import load_agent
from asyncrl.config.schema import Config, EvalTable
from asyncrl.errors import RunError
from asyncrl.monitoring.records import Line
from asyncrl.monitoring.stuck import StuckTasks
from asyncrl.reports import Means, Tally
from asyncrl.rollout.actor import Actor, environment_of
from asyncrl.rollout.environment import TEAM_RETURN, TRUE_RETURN, limit_on_inline_calls

FIRST_SEED = 1 << 30
"""The first id of an evaluation actor. No training actor's id gets this high."""


class Evaluation(msgspec.Struct, frozen=True, kw_only=True):
    others: dict[str, float | str]
    """The means of the agent's own figures."""
    episodes: int
    mean_return: float | None
    std_return: float | None
    version: int

    def line(self) -> Line:
        fields = msgspec.structs.asdict(self)
        return fields.pop("others") | fields


async def _evaluate_greedily(client: Client, config: Config, actor: Actor) -> None:
    """The evaluation of an agent that defines none."""
    from asyncrl.rollout.seats.greedy import play_greedily  # Other agents may skip Gymnasium.

    await play_greedily(client, actor)


async def play_episode(client: Client, config: Config, number: int) -> Line:
    """Play evaluation episode `number`. Returns its figures, with the return under "return"."""
    evaluate = load_agent(config.agent, config.import_paths).evaluate or _evaluate_greedily
    config = config.for_evaluation()
    tally = Tally()
    actor = Actor(FIRST_SEED + number, config, tally)
    environment_of(actor).is_for_evaluation = True
    try:
        await environment_of(actor).make_ahead()
        outcome = await evaluate(client, config, actor)
    finally:
        await actor.env.close()
    figures = Means()
    figures.add(outcome if isinstance(outcome, Mapping) else {"return": outcome})
    means = figures.take_means()
    for other in ("episode_return", "mean_return"):
        if other in means:
            means.setdefault("return", means.pop(other))
    if tally.returns:
        means.setdefault("return", tally.returns[-1])
    for name, mean in tally.metrics.take_means().items():
        if name in (TRUE_RETURN, *config.env.metrics) or name.startswith(TEAM_RETURN):
            means.setdefault(name, mean)
    return dict(means)


def sum_up(episodes: list[Line], versions: Mapping[str, int]) -> Evaluation:
    returns = [episode.get("return") for episode in episodes]
    finite = [value for value in returns if isinstance(value, float) and math.isfinite(value)]
    others = Means()
    for episode in episodes:
        others.add({name: value for name, value in episode.items() if name != "return"})
    return Evaluation(
        others=others.take_means(),
        episodes=len(episodes),
        mean_return=statistics.fmean(finite) if finite else None,
        std_return=statistics.pstdev(finite) if finite else None,
        version=version_of(versions),
    )


def version_of(versions: Mapping[str, int]) -> int:
    """The one version that stands for a run: that of "policy", or else the highest."""
    return versions.get("policy", max(versions.values(), default=0))


@contextlib.asynccontextmanager
async def time_limit(config: Config, number: int) -> AsyncIterator[None]:
    """Apply `eval.timeout` to an episode that is not played as a job."""
    try:
        async with asyncio.timeout(config.eval.timeout) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise RunError(
            f"evaluation episode {number} took over eval.timeout, {config.eval.timeout:g} s; "
            "raise that, or give the environment a time limit if its episodes may never end"
        ) from None


async def evaluate(
    client: Client, config: Config, versions: Mapping[str, int], episodes: int
) -> Evaluation:
    numbers = iter(range(episodes))
    results = {}

    async def play_some() -> None:
        for number in numbers:
            async with time_limit(config, number):
                results[number] = await play_episode(client, config, number)

    with limit_on_inline_calls(config):
        await all_of(play_some() for _ in range(config.rollout.concurrency))
    return sum_up([results[number] for number in range(episodes)], versions)


async def work_on_evaluations(client: Client, config: Config, watch: StuckTasks) -> NoReturn:
    """Play evaluation jobs in a worker. The agent's `evaluate` gets a client with pinned keys."""

    def with_the_runs(env_kwargs: str) -> Config:
        """A worker may have been given another config than the run's own."""
        if env_kwargs == arguments.as_text(config.eval.env_kwargs):
            return config
        table = EvalTable(env_kwargs=arguments.from_text(env_kwargs, "eval.env_kwargs"))
        return dataclasses.replace(config, eval=table)

    async def handle(task: tuple[int, dict[str, int], str]) -> Line:
        number, versions, env_kwargs = task
        async with client.pinned(versions) as pinned:
            with watch.watching_this_task():
                return await play_episode(pinned, with_the_runs(env_kwargs), number)

    await client.jobs(names.EVALUATE).work(handle, config.rollout.concurrency)
