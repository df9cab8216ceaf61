"""Recording an evaluation episode."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from asyncrl.client.client import Client
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError
from asyncrl.run.evaluation import play_episode, time_limit

_MOST_FRAMES = 5000


def check_video(config: Config, path: Path) -> None:
    if not (config.env.id or config.env.factory):
        raise ConfigError(f"--video needs an [env] to draw, and {config.agent!r} has its own game")
    if not path.parent.is_dir():
        raise ConfigError(f"cannot write {path}: there is no folder {path.parent}")
    _writer(path)


async def record(client: Client, config: Config, path: Path) -> None:
    """Play the first evaluation episode, in an environment that draws each step."""
    # SDL draws off screen by itself where there is no display. Its "dummy" driver may draw nothing.
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    frames: list[Any] = []
    rates = [30]

    class Recording(Config):
        def make_env(self) -> Any:
            import gymnasium

            env = super().make_env()
            rates.append(getattr(env, "metadata", {}).get("render_fps") or 30)
            step = env.step

            def draw(action: Any) -> Any:
                result = step(action)
                if len(frames) < _MOST_FRAMES:
                    frames.append(env.render().copy())
                return result

            try:
                env.reset()
                env.render()
            except gymnasium.error.DependencyNotInstalled as error:
                raise ConfigError(f"{error}; install asyncrl's extra [video]") from None
            env.step = draw
            return env

    kwargs = config.env.kwargs | {"render_mode": "rgb_array"}
    table = dataclasses.replace(config.env, kwargs=kwargs, mode="inline")
    async with time_limit(config, 0):
        await play_episode(client, dataclasses.replace(Recording(**vars(config)), env=table), 0)
    timing = {"duration": 1000 / rates[-1], "loop": 0} if _is_gif(path) else {"fps": rates[-1]}
    try:
        _writer(path)(path, frames, **timing)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot write {path}: {error}") from None


def _is_gif(path: Path) -> bool:
    return path.suffix.lower() == ".gif"


def _writer(path: Path) -> Any:
    if not _is_gif(path) and path.suffix.lower() != ".mp4":
        raise ConfigError(f"--video takes a .gif or .mp4 file, not {path.name!r}")
    try:
        import imageio.v3

        if not _is_gif(path):
            import imageio_ffmpeg  # noqa: F401
    except ImportError:
        raise ConfigError("--video needs asyncrl's extra [video]") from None
    return imageio.v3.imwrite
