"""A run's counters."""

import statistics

import msgspec

from asyncrl.monitoring.records import Figures
from asyncrl.nests.nest import Nest

RECENT_EPISODES = 100


class Progress(msgspec.Struct):
    """The counters. Each checkpoint saves them, and they count on across resumes."""

    env_steps: int = 0
    episodes: int = 0
    updates: int = 0
    env_errors: int = 0
    seconds: float = 0.0
    """The time from the first step to the last, without the time before a resume."""
    recent_returns: list[float] = []
    best_return: float | None = None
    evaluated_at: int = 0
    """The step count of the last evaluation."""
    eval_return: float | None = None

    @property
    def mean_return(self) -> float | None:
        return statistics.fmean(self.recent_returns) if self.recent_returns else None

    def add_episode(self, episode_return: float) -> None:
        self.episodes += 1
        self.recent_returns.append(episode_return)
        del self.recent_returns[:-RECENT_EPISODES]

    def figures(self, version: int) -> Figures:
        return Figures(
            env_steps=self.env_steps,
            episodes=self.episodes,
            seconds=self.seconds,
            steps_per_second=self.env_steps / self.seconds if self.seconds else 0.0,
            mean_return=self.mean_return,
            updates=self.updates,
            env_errors=self.env_errors,
            version=version,
        )

    def saved(self) -> Nest:
        return msgspec.to_builtins(self)

    def restore(self, saved: Nest) -> None:
        """Restore in place, since every part of the coordinator holds this object."""
        restored = msgspec.convert(saved, Progress)
        for name, value in msgspec.structs.asdict(restored).items():
            setattr(self, name, value)
