"""Atari games with the usual preprocessing, singly and in ALE's own vectors."""

import inspect
from typing import Any

import ale_py
import gymnasium
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def make(
    game: str = "Pong",
    size: int = 84,
    grey: bool = True,
    stack: int = 4,
    sticky: float = 0.0,
    max_frames: int = 108_000,
    render_mode: str | None = None,
) -> gymnasium.Env[Any, Any]:
    """Up to 30 no-ops, then 4 frames a step, the last two of them pooled, and `stack` stacked."""
    env = gymnasium.make(
        f"ALE/{game}-v5",
        frameskip=1,
        obs_type="ram",  # The wrapper reads the screen itself, and only of the frames it needs.
        repeat_action_probability=sticky,
        max_num_frames_per_episode=max_frames,
        render_mode=render_mode,
        disable_env_checker=True,
    )
    env.observation_space = gymnasium.spaces.Box(0, 255, (210, 160, 3), np.uint8)
    env = AtariPreprocessing(env, screen_size=size, grayscale_obs=grey)
    return FrameStackObservation(env, stack) if stack > 1 else env


def make_vector(num_envs: int, **options: Any) -> gymnasium.vector.VectorEnv[Any, Any, Any]:
    """Takes the options of `make`, and gives the same spaces."""
    call = inspect.signature(make).bind(**options)
    call.apply_defaults()
    given = call.arguments
    if given["stack"] == 1:  # ALE's would have an axis more.
        return gymnasium.vector.SyncVectorEnv([lambda: make(**options)] * num_envs)
    vector = ale_py.AtariVectorEnv(
        gymnasium.spec(f"ALE/{given['game']}-v5").kwargs["game"],
        num_envs,
        num_threads=1,  # The cores are shared out among workers instead.
        img_height=given["size"],
        img_width=given["size"],
        grayscale=given["grey"],
        stack_num=given["stack"],
        repeat_action_probability=given["sticky"],
        max_num_frames_per_episode=given["max_frames"],
        reward_clipping=False,
        use_fire_reset=False,
    )
    return _FullStacks(vector)


class _FullStacks(gymnasium.vector.VectorWrapper):
    """Starts a stack with copies of the episode's first frame, as `make` does. ALE uses zeros."""

    def __init__(self, env: gymnasium.vector.VectorEnv[Any, Any, Any]) -> None:
        super().__init__(env)
        self._ages = np.zeros(env.num_envs, int)
        """The steps of each member's episode. It is -1 if the next step will reset the member."""

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._ages[(options or {}).get("reset_mask", slice(None))] = 0
        stacks, info = self.env.reset(seed=seed, options=options)
        return self._filled(stacks), info

    def step(self, actions: Any) -> Any:
        stacks, rewards, terminated, truncated, info = self.env.step(actions)
        self._ages += 1
        stacks = self._filled(stacks)
        self._ages[terminated | truncated] = -1
        return stacks, rewards, terminated, truncated, info

    def _filled(self, stacks: Any) -> Any:
        blank = stacks.shape[1] - 1 - self._ages
        for member in np.flatnonzero((blank > 0) & (self._ages >= 0)):
            stacks[member, : blank[member]] = stacks[member, blank[member]]
        return stacks
