"""A run's counters, and the rule that stops it."""

import dataclasses
import statistics
from dataclasses import dataclass, field
from typing import Any

from asyncrl.config.schema import StopTable

_RECENT_EPISODES = 100


@dataclass
class Progress:
    """All of it is in each checkpoint, and counts on across resumes."""

    env_steps: int = 0
    episodes: int = 0
    updates: int = 0
    env_errors: int = 0
    seconds: float = 0.0
    """From the first step to the last, without the time between runs."""
    recent_returns: list[float] = field(default_factory=list)
    best_return: float | None = None
    evaluated_at: int = 0
    """The step count of the last evaluation."""
    eval_return: float | None = None

    @property
    def mean_return(self) -> float | None:
        return statistics.fmean(self.recent_returns) if self.recent_returns else None

    def add_episodes(self, returns: list[float], stop: StopTable) -> None:
        """Counts up to the episode at which the `mean_return` rule holds."""
        for episode_return in returns:
            self.episodes += 1
            self.recent_returns.append(episode_return)
            del self.recent_returns[:-_RECENT_EPISODES]
            if self._return_reached(stop):
                return

    def is_best(self, score: float | None) -> bool:
        """Note a score, and say whether it beats all before it."""
        if score is None or (self.best_return is not None and score <= self.best_return):
            return False
        self.best_return = score
        return True

    def rule_that_holds(self, stop: StopTable, seconds: float) -> str | None:
        if self._return_reached(stop):
            return "mean_return"
        latest = self.eval_return
        if stop.eval_return is not None and latest is not None and latest >= stop.eval_return:
            return "eval_return"
        if stop.env_steps is not None and self.env_steps >= stop.env_steps:
            return "env_steps"
        if stop.seconds is not None and seconds >= stop.seconds:
            return "seconds"
        return None

    def figures(self) -> dict[str, Any]:
        return {
            "env_steps": self.env_steps,
            "episodes": self.episodes,
            "seconds": self.seconds,
            "steps_per_second": self.env_steps / self.seconds if self.seconds else 0.0,
            "mean_return": self.mean_return,
            "updates": self.updates,
            "env_errors": self.env_errors,
        }

    def saved(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _return_reached(self, stop: StopTable) -> bool:
        if stop.mean_return is None or len(self.recent_returns) < _RECENT_EPISODES:
            return False
        return statistics.fmean(self.recent_returns) >= stop.mean_return
