"""A Gymnasium environment from a simulator that calls the agent.

Each episode runs in a greenlet, which is a call stack that can be paused. `decide` pauses the
simulator's stack and goes back to the caller of `step`, so no thread is needed.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

import greenlet
import gymnasium
import numpy as np

from asyncrl.errors import ConfigError

Simulate = Callable[[Callable[..., Any], np.random.Generator], Any]

_MOST_EMPTY_EPISODES = 1000


class CallbackEnv(gymnasium.Env[Any, Any]):
    """`simulate(decide, rng)` plays one episode, and returns the last reward.

    `action = decide(observation, reward=0.0, **info)` asks for a decision, and pays for the one
    before it. With `terminated=True` or `truncated=True`, it ends the episode there.
    """

    _episode: "_Episode | None" = None

    def __init__(
        self,
        simulate: Simulate,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
    ) -> None:
        is_lazy = inspect.iscoroutinefunction(simulate) or inspect.isgeneratorfunction(simulate)
        if is_lazy or not callable(simulate):
            raise ConfigError(
                "CallbackEnv takes a plain function simulate(decide, rng), without `async` or "
                f"`yield`, and not {simulate!r:.80}"
            )
        self.observation_space = observation_space
        self.action_space = action_space
        self._simulate = simulate
        self._observation: Any = None
        self._early_reward: Any = None
        """What the first `decide` has paid. A reset has no reward, so the first step pays it."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        for _ in range(_MOST_EMPTY_EPISODES):  # An episode without a decision teaches nothing.
            self.close()
            episode = self._episode = _Episode(self._simulate)
            asked = episode.resume(episode.decide, self.np_random)
            if not episode.has_ended():
                self._observation, self._early_reward, _, _, info = asked
                return self._observation, info
        raise ConfigError(
            f"simulate never called decide for an action in {_MOST_EMPTY_EPISODES:,} episodes; it "
            "must do so before the episode ends, and in the thread that runs it"
        )

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        episode = self._episode
        if episode is None or episode.has_ended():
            raise gymnasium.error.ResetNeeded("no episode is under way: call reset() first")
        result = episode.resume(action)
        if episode.stack.dead:
            last_reward = 0.0 if result is None else result
            result = copy.deepcopy(self._observation), last_reward, True, False, {}
        self._observation, reward, terminated, truncated, info = result
        if self._early_reward:
            reward = reward + self._early_reward
            self._early_reward = None
        return self._observation, reward, terminated, truncated, info

    def close(self) -> None:
        episode, self._episode = self._episode, None
        if episode is not None:
            episode.unwind()

    def __del__(self) -> None:
        """Python cannot collect a paused stack that refers to its own episode."""
        with contextlib.suppress(Exception):  # Only the episode's own thread can unwind it.
            self.close()


class _Episode:
    """One call of `simulate`."""

    def __init__(self, simulate: Simulate) -> None:
        self.stack = greenlet.greenlet(simulate)
        self._paused = self.stack
        """The stack that waits in `decide`. A simulator may have greenlets of its own."""
        self._caller = greenlet.getcurrent()
        self._has_given_its_end = False
        self._is_abandoned = False

    def has_ended(self) -> bool:
        return self._has_given_its_end or self.stack.dead

    def resume(self, *values: Any) -> Any:
        """Run until the next decision, or the end. The simulator's errors come out here."""
        self._caller = self.stack.parent = greenlet.getcurrent()
        return self._paused.switch(*values)

    def decide(
        self,
        observation: Any,
        reward: Any = 0.0,
        *,
        terminated: bool = False,
        truncated: bool = False,
        **info: Any,
    ) -> Any:
        if self._is_abandoned:  # The simulator has caught the first one.
            raise greenlet.GreenletExit
        self._has_given_its_end = bool(terminated or truncated)
        self._paused = greenlet.getcurrent()
        return self._caller.switch(observation, reward, bool(terminated), bool(truncated), info)

    def unwind(self) -> None:
        """Raise `GreenletExit` in the simulator, so that its `finally` blocks run."""
        self._is_abandoned = True
        if self.stack.dead:
            return
        for stack in self._paused, self.stack:
            if not stack.dead:
                stack.parent = greenlet.getcurrent()
                stack.throw()
