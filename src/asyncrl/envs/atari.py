"""Atari games with the usual preprocessing."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation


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
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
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
