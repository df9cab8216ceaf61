"""DQN's actors: ε-greedy play, sent in unrolls with their priorities."""

import asyncio
from collections.abc import Iterator
from typing import Any

import numpy as np

import asyncrl
from asyncrl.agents.dqn.returns import LEAST_PRIORITY, Array, n_step, reward_unit
from asyncrl.agents.dqn.settings import Settings
from asyncrl.agents.spaces.readers import reader_for, servers_conventions
from asyncrl.agents.spaces.teams import MaskRecord


def epsilon_of(number: int, config: asyncrl.Config) -> float:
    """An actor's ε, from `epsilon` down to `epsilon ** (1 + epsilon_spread)`.

    With `epsilon_over = "run"` the workers' values interleave, so each worker has high and low
    ones.
    """
    settings: Settings = config.settings
    actors = config.rollout.concurrency
    workers = max(1, config.rollout.workers) if settings.epsilon_over == "run" else 1
    worker, actor = divmod(number, actors)
    share = (actor * workers + worker % workers) / max(1, actors * workers - 1)
    return settings.epsilon ** (1 + settings.epsilon_spread * share)


async def play_together(
    client: asyncrl.Client, config: asyncrl.Config, actors: list[asyncrl.Actor]
) -> None:
    settings: Settings = config.settings
    policy = client.model("policy")
    replay = client.replay("steps")
    mask_record = MaskRecord(client)
    largest_reward = 0.0
    rng = actors[0].rng
    conventions = await servers_conventions(client)
    epsilons = np.array([epsilon_of(actor.id, config) for actor in actors])
    stack = conventions.reading != "packed"
    async with asyncrl.Seats(actors, masks=settings.masks, stack=stack) as seats:
        ready = await anext(seats)
        spaces = seats.spaces(ready.team)
        recorder = asyncrl.Recorder(reader_for(spaces.observation_space, conventions))
        await client.store.wait("learning")
        while True:
            values = _of_legal(await policy.many(*recorder.see(ready)), ready.masks)
            explores = rng.random(len(values)) < epsilons[ready.seats]
            scores = np.where(explores[:, None], rng.random(values.shape), values)
            actions = _of_legal(scores, ready.masks).argmax(1)
            recorder.note((actions, values))
            seats.act(actions + spaces.action_space.start)
            if recorder.steps >= settings.unroll * seats.count:
                steps = recorder.take(longest=settings.unroll)
                if steps.masks is not None:
                    await mask_record.note(ready.team)
                last_values = await _last_values(policy, steps)
                largest_reward = max(largest_reward, float(np.abs(steps.rewards).max()))
                unrolls = unrolls_of(steps, last_values, settings, reward_unit(largest_reward))
                await asyncio.gather(*(replay.add_episode(*unroll) for unroll in unrolls))
            ready = await anext(seats)


def _of_legal(values: Array, masks: Array | None) -> Array:
    return values if masks is None else np.where(masks, values, -np.inf)


async def _last_values(policy: asyncrl.ModelHandle, steps: asyncrl.Steps) -> Array:
    """The best legal value after each sequence, which is 0 where it has terminated."""
    alive = ~steps.terminated[steps.lengths.cumsum() - 1]
    best = np.zeros(len(alive), np.float32)
    if alive.any():
        values = await policy.many(*(column[alive] for column in steps.last_observations))
        masks = None if steps.last_masks is None else steps.last_masks[alive]
        best[alive] = _of_legal(values, masks).max(1)
    return best


def unrolls_of(
    steps: asyncrl.Steps, last_values: Array, settings: Settings, unit: float = 1.0
) -> Iterator[tuple[dict[str, Any], Array]]:
    """Yield each sequence's rows for the replay, with their TD errors as priorities.

    Each sequence gets one more row, at priority 0, for the observation after its last step. The
    values are in this `unit` of reward.
    """
    actions, values = steps.notes
    ends = steps.lengths.cumsum()

    def with_last(column: Array, last: Any) -> Array:
        return np.insert(column, ends, last, axis=0)

    features = tuple(map(with_last, steps.observations, steps.last_observations))
    columns = {
        "action": with_last(actions, 0),
        "reward": with_last(steps.rewards, 0),
        "alive": with_last(np.ones(len(actions), bool), ~steps.terminated[ends - 1]),
    }
    if steps.masks is not None:
        columns["mask"] = with_last(steps.masks, steps.last_masks)
    best = with_last(values.max(1), last_values)
    chosen = with_last(values[np.arange(len(actions)), actions], 0)

    stops = ends + np.arange(1, len(ends) + 1)
    rows = np.arange(len(best))
    near = rows[:, None] + np.arange(settings.n_step + 1)
    is_own = near < np.repeat(stops, steps.lengths + 1)[:, None]
    rewards, alive = (columns[name].take(near, mode="clip") for name in ("reward", "alive"))
    sums, horizons, factors = n_step(rewards, alive, is_own, settings.gamma)
    errors = sums / unit + factors * best[rows + horizons] - chosen
    priorities = np.where(horizons > 0, np.abs(errors) + LEAST_PRIORITY, 0)

    for own in map(slice, stops - steps.lengths - 1, stops):
        unroll = {name: column[own] for name, column in columns.items()}
        yield {"features": tuple(column[own] for column in features), **unroll}, priorities[own]
