"""An actor's vector environment, for `env.vector`."""

from typing import Any

import numpy as np

from asyncrl.agent.environment import Environment


class VectorEnvironment(Environment):
    """As in Gymnasium, a member whose episode has ended is reset by the next `step`.

    That step is no transition, and is not counted.
    """

    def _begin(self) -> None:
        self._returns = np.zeros(self._config.env.vector or 0)
        self._resetting = 0

    def _count(self, reward: Any, terminated: Any, truncated: Any) -> None:
        self._returns += reward
        if not np.isfinite(self._returns.sum()):
            raise ValueError(f"a reward is {reward[~np.isfinite(self._returns)][:1]}")
        (ended,) = (terminated | truncated).nonzero()
        self._tally.steps += len(self._returns) - self._resetting
        self._resetting = len(ended)
        if self._resetting:
            self._tally.returns += self._returns[ended].tolist()
            self._returns[ended] = self._failures = 0
