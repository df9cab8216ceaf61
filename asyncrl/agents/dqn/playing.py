"""DQN's actors: ε-greedy play, sent in unrolls with their priorities."""

import asyncio
from collections.abc import Iterator
from typing import Any

import numpy as np

import asyncrl
from asyncrl.agents.dqn.returns import LEAST_PRIORITY, Array, n_step, reward_unit
from asyncrl.agents.dqn.settings import Settings
from asyncrl.agents.spaces.teams import MaskRecord
from asyncrl.agents.spaces.views import View, servers_conventions

_BEST = -1.0
"""The draw that takes the best action."""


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
    play = client.model("policy").method("play")  # `Network.play`, on the server
    replay = client.replay("steps")
    mask_record = MaskRecord(client)
    largest_reward = 0.0
    rng = actors[0].rng
    conventions = await servers_conventions(client)
    epsilons = np.array([epsilon_of(actor.id, config) for actor in actors])
    async with conventions.seats(actors, settings.masks) as seats:
        ready = await anext(seats)
        spaces = seats.spaces(ready.team)
        view = View(spaces, conventions, settings.masks)
        recorder = asyncrl.Recorder(view)
        await client.store.wait("learning")
        while True:
            chances, draws = rng.random((2, len(ready.seats)))
            draws[chances >= epsilons[ready.seats]] = _BEST
            features = view.for_call(recorder.see(ready))
            chosen = await play.many(*features, draws=draws, mask=ready.masks)
            recorder.note(chosen)
            seats.act(chosen[0] + spaces.action_space.start)
            if recorder.steps >= settings.unroll * seats.agents:
                steps = recorder.take(longest=settings.unroll)
                view.check_ends(steps)
                if steps.masks is not None or view.has_met_a_mask:
                    await mask_record.note(ready.team)
                last_values = await _last_values(play, steps)
                largest_reward = max(largest_reward, float(np.abs(steps.rewards).max()))
                unit = reward_unit(largest_reward)
                elapsed = conventions.elapsed_in(steps)
                unrolls = unrolls_of(steps, last_values, settings, unit, elapsed)
                await asyncio.gather(*(replay.add_episode(*unroll) for unroll in unrolls))
            ready = await anext(seats)


async def _last_values(play: asyncrl.ModelHandle, steps: asyncrl.Steps) -> Array:
    """The best legal value after each sequence, which is 0 where it has terminated."""
    alive = ~steps.terminated[steps.lengths.cumsum() - 1]
    best = np.zeros(len(alive), np.float32)
    if alive.any():
        features = [column[alive] for column in steps.last_observations]
        masks = None if steps.last_masks is None else steps.last_masks[alive]
        draws = np.full(alive.sum(), _BEST)
        _, _, best[alive] = await play.many(*features, draws=draws, mask=masks)
    return best


def unrolls_of(
    steps: asyncrl.Steps,
    last_values: Array,
    settings: Settings,
    unit: float = 1.0,
    elapsed: Array | None = None,
) -> Iterator[tuple[dict[str, Any], Array]]:
    """Yield each sequence's rows for the replay, with their TD errors as priorities.

    Each sequence gets one more row, at priority 0, for the observation after its last step. The
    values are in this `unit` of reward.
    """
    actions, values, best_values = steps.notes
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
    if elapsed is not None:
        columns["elapsed"] = with_last(elapsed, 0)
    best = with_last(best_values, last_values)
    chosen = with_last(values, 0)

    stops = ends + np.arange(1, len(ends) + 1)
    rows = np.arange(len(best))
    near = rows[:, None] + np.arange(settings.n_step + 1)
    is_own = near < np.repeat(stops, steps.lengths + 1)[:, None]
    windows = {name: one.take(near, mode="clip") for name, one in columns.items() if one.ndim == 1}
    sums, horizons, factors = n_step(windows, is_own, settings.gamma)
    errors = sums / unit + factors * best[rows + horizons] - chosen
    priorities = np.where(horizons > 0, np.abs(errors) + LEAST_PRIORITY, 0)

    for own in map(slice, stops - steps.lengths - 1, stops):
        unroll = {name: column[own] for name, column in columns.items()}
        yield {"features": tuple(column[own] for column in features), **unroll}, priorities[own]
