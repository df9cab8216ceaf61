"""Holding a leaving agent's last step back, so that late rewards can be added to it.

A held step ages, so a game that never pays late should not wait. Only play can tell which kind a
game is. So the first leavers wait long, and the rest as long as those have shown to be needed. A
reward that still comes too late is refused, and never dropped.
"""

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.rollout.multi_agent import Leavers

_FIRST_LEAVERS = 256
_FIRST_HOLD = 1000  # steps
_MARGIN = 4
_SPARE_SEATS = 64


@dataclasses.dataclass
class LastStep:
    observation: Any
    mask: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, float]


class Hold:
    """How many steps a last step waits. The games of one `Seats` find that out together."""

    def __init__(self, fixed: float | None) -> None:
        self._fixed = fixed
        self.released = 0
        """How many held steps have been given out."""
        self.longest_delay = 0
        """The most steps between an agent's leaving and a reward for it, or its coming back."""

    @property
    def is_finding_out(self) -> bool:
        return self._fixed is None and self.released < _FIRST_LEAVERS

    @property
    def needed(self) -> float:
        return _MARGIN * self.longest_delay if self._fixed is None else self._fixed

    @property
    def steps(self) -> float:
        return max(_FIRST_HOLD, self.needed) if self.is_finding_out else self.needed


class HeldSteps:
    """The last steps that wait in one game. Each goes to `give_out` once, with its agent."""

    def __init__(self, hold: Hold, give_out: Callable[[Any, LastStep], None]) -> None:
        self._hold = hold
        self._give_out = give_out
        self._steps: dict[Any, LastStep] = {}
        """Oldest first."""
        self._time = 0
        """The game's steps in this episode."""
        self._left_at: Leavers[int] = Leavers()

    def begin_episode(self) -> None:
        self._time = 0
        self._left_at.clear()

    def add(self, agent: Any, last: LastStep, game_goes_on: bool) -> None:
        self._left_at.add(agent, self._time)
        if game_goes_on and self._hold.steps:
            self._steps[agent] = copy.deepcopy(last)  # The game may reuse its arrays.
        else:
            self._give_out(agent, last)

    def pay(self, agent: Any, reward: float, comes_back: bool) -> None:
        """If the agent has left, add the reward to its last step. Coming back ends the wait."""
        if agent not in self._left_at:
            return
        delay = self._time - self._left_at[agent]
        if agent in self._steps:
            self._steps[agent].reward += reward
            # A game may pay an agent as it comes back. Later, that may be only a name used again.
            if reward or (comes_back and self._hold.is_finding_out):
                self._hold.longest_delay = max(self._hold.longest_delay, delay)
            if comes_back:
                self._release(agent)
        elif reward:
            raise _too_late(agent, delay)
        if comes_back:
            del self._left_at[agent]

    def begin_step(self) -> None:
        """Give out the last steps that have waited long enough, and count the game's next step."""
        if self._steps:
            self._release_older_than(self._hold.steps)
        self._time += 1

    def make_room(self) -> None:
        """Call it as an agent joins.

        Where agents come and go all the time, the long first hold would keep back most steps. So
        only the latest leavers wait for longer than is known to be needed.
        """
        self._release_older_than(self._hold.needed, keeping=_SPARE_SEATS)

    def release_all(self) -> None:
        self._release_older_than(0)

    def _release_older_than(self, steps: float, keeping: int = 0) -> None:
        while len(self._steps) > keeping:
            oldest = next(iter(self._steps))
            if self._time - self._left_at.get(oldest, -math.inf) < steps:
                return
            self._release(oldest)

    def _release(self, agent: Any) -> None:
        self._hold.released += 1
        self._give_out(agent, self._steps.pop(agent))


def _too_late(agent: object, delay: int) -> ConfigError:
    return ConfigError(
        f"the game paid the agent {agent!r} at step {delay} after it left, when its last step had "
        "been given out to learn from; set env.late_reward_steps to the longest delay that the "
        f"game can have, or try {_MARGIN * delay}; a run can be resumed with it"
    )
