"""EfficientZero's actor: a search for each move, and games sent to the replay in segments."""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

import asyncrl
from asyncrl.agents.efficientzero.settings import END_OF_PLAY, Settings
from asyncrl.agents.efficientzero.targets import (
    LEAST_PRIORITY,
    Array,
    bootstrap_steps,
    value_targets,
)
from asyncrl.agents.spaces.observations import Observations
from asyncrl.agents.spaces.views import servers_conventions

_REST_SECONDS = 5.0


class Step(NamedTuple):
    """A game's last step only holds the frame that it ended on."""

    frame: Array
    action: int
    reward: float
    policy: Array
    alive: bool
    predicted: float = 0.0
    searched: float = 0.0
    mask: Array | None = None
    """The legal actions, or None with `settings.masks = false`."""

    def end_on(self, frame: Array, alive: bool, mask: Array | None = None) -> "Step":
        """The extra step that ends a game, if this step was its last move."""
        return Step(frame, 0, 0.0, 0 * self.policy, alive, 0.0, self.searched, mask)


class Frames:
    """An observation as one array: an image with its channels first, or else a vector."""

    def __init__(self, observation_space: Any, action_space: Any, channel_axis: str) -> None:
        self._features = Observations(observation_space, channel_axis)
        self.is_revised = self._features.is_revised
        parts = [*self._features.image_shapes, *[(n,) for n in [self._features.vector_size] if n]]
        if len(parts) != 1 or not isinstance(action_space, spaces.Discrete):
            raise asyncrl.ConfigError(
                "efficientzero takes one image or one vector, and Discrete actions, "
                f"not {observation_space} and {action_space}"
            )
        self.shape, self.scale = parts[0], [*self._features.image_scales, 1.0][0]
        self.actions, self.first_action = int(action_space.n), int(action_space.start)

    def __call__(self, observation: Any) -> Array:
        return self._features.stack([observation])[-1][0].copy()


async def play(client: asyncrl.Client, config: asyncrl.Config, actor: asyncrl.Actor) -> None:
    settings: Settings = config.settings
    if await play_has_ended(client, settings):
        await _rest(client)
        return
    before, after = settings.window
    steps: list[Step] = []
    first = 0  # A segment repeats the steps around its own, which windows reach into.
    async for step, last, _ in _moves(client, settings, actor, _in_training(client, settings)):
        steps.append(step)
        if last or len(steps) > first + settings.segment + after:
            stop = len(steps) - 1 if last else first + settings.segment
            updates = await client.store.get("updates")
            highest = None
            if settings.first_priority == "highest":
                highest = await client.store.get("highest_priority")
            await client.replay("steps").add_episode(
                *segment(steps, first, stop, updates, settings, highest)
            )
            kept = len(steps) if last else max(0, stop - before)
            steps = steps[kept:]
            first = max(0, stop - kept)


async def play_has_ended(client: asyncrl.Client, settings: Settings) -> bool:
    return bool(settings.total_steps) and await client.store.get("steps", 0) >= settings.total_steps


async def _rest(client: asyncrl.Client) -> None:
    """End play, and let the learner go on without new steps. A restarted server is told again."""
    await client.call(END_OF_PLAY)
    await client.replay("steps").size()  # At any request, it looks at the samples that wait.
    await asyncio.sleep(_REST_SECONDS)


async def _in_training(client: asyncrl.Client, settings: Settings) -> AsyncIterator[float]:
    """Yield the temperature for each move of a training episode, until the episode must be cut."""
    updates = await client.store.wait("updates")
    for _ in range(settings.longest_episode or sys.maxsize):
        if settings.total_steps and await client.store.increment("steps") > settings.total_steps:
            return
        if settings.temperature_by == "move":
            updates = await client.store.get("updates")
        yield (1.0, 1.0, 0.5, 0.25)[min(3, 4 * updates // settings.total_updates)]


async def evaluate(client: asyncrl.Client, config: asyncrl.Config, actor: asyncrl.Actor) -> float:
    return sum(
        [reward async for _, _, reward in _moves(client, config.settings, actor, _greedily())]
    )


async def _greedily() -> AsyncIterator[float]:
    while True:
        yield 0.0


def segment(
    steps: list[Step],
    first: int,
    stop: int,
    updates: int,
    settings: Settings,
    priority: float | None = None,
) -> tuple[dict[str, Array], Array]:
    """Rows for the replay, and their priorities. Only those from `first` to `stop` can be drawn.

    These rows get `priority`, or if that is None, the error of their value, |v − z|.
    """
    frame, action, reward, policy, alive, predicted, searched, mask = map(
        np.array, zip(*steps, strict=True)
    )
    ends = bootstrap_steps(np.ones((1, len(steps)), bool), np.array([settings.td_steps]), stop)
    (returns,) = value_targets(reward[None], ends, (searched * alive)[ends], settings.gamma)
    priorities = np.zeros(len(steps))
    priorities[first:stop] = priority or np.abs(predicted[:stop] - returns)[first:] + LEAST_PRIORITY
    rows = {"frame": frame, "action": action, "policy": policy, "alive": alive}
    if steps[0].mask is not None:
        rows["mask"] = mask
    return rows | {
        "reward": reward.astype(np.float32),
        "born": np.full(len(steps), updates),
    }, priorities


async def _moves(
    client: asyncrl.Client,
    settings: Settings,
    actor: asyncrl.Actor,
    temperatures: AsyncIterator[float],
) -> AsyncIterator[tuple[Step, bool, float]]:
    """Yield one episode's steps, each with whether it ends a game, and its unclipped reward.

    The episode is cut when `temperatures` ends.
    """
    env = actor.env
    searching = client.model("policy").method("play")
    conventions = await servers_conventions(client)
    observation, info = await env.reset()
    frames = Frames(env.observation_space, env.action_space, conventions.channel_axis)
    masks = asyncrl.Masks(env.action_space)

    async def mask_of(observation: Any, info: Any, is_last: bool = False) -> Array | None:
        if not settings.masks:
            return None
        flags = masks.stack([await actor.action_mask(observation, info)], is_last)
        return np.ones(masks.width, bool) if flags is None else flags[0]

    frame = frames(observation)
    mask = await mask_of(observation, info)
    rewards = []
    stack = np.zeros((settings.frames, *frame.shape), frame.dtype)
    step = None
    """The game's latest step."""
    async for temperature in temperatures:
        stack = np.concatenate([stack[1:], frame[None]])
        seed = actor.rng.integers(1 << 62)
        found = searching.options(temperature=temperature)(stack, seed, mask=mask)
        action, policy, predicted, searched = await found
        lives = info.get("lives", 0)
        outcome = await env.step(int(action) + frames.first_action)
        observation, reward, terminated, truncated, info = outcome
        learned = float(np.sign(reward) if settings.clip_rewards else reward)
        step = Step(frame, int(action), learned, policy, True, predicted, searched, mask)
        yield step, False, float(reward)
        frame = frames(observation)
        mask = await mask_of(observation, info, is_last=terminated or truncated)
        rewards.append(float(reward))
        dead = terminated or (settings.life_ends_game and info.get("lives", 0) < lives)
        if truncated or dead:
            yield step.end_on(frame, alive=not dead, mask=mask), True, 0.0
            stack = np.zeros_like(stack)
            step = None
        if terminated or truncated:
            return
    if step:
        yield step.end_on(frame, alive=True, mask=mask), True, 0.0
    if rewards:  # The environment has not seen it end.
        actor.report(episode_return=sum(rewards))
