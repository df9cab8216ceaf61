"""How long a leaving agent's last step is held back, so that late rewards can be added to it.

A held step ages, so a game that never pays late should not wait. Only play can tell which kind a
game is. So the first leavers wait long, and the rest as long as those have shown to be needed. A
reward that still comes too late is refused, and never dropped.
"""

from asyncrl.errors import ConfigError

FIRST_LEAVERS = 256
FIRST_HOLD = 1000
"""The steps that the first leavers are held for."""
_MARGIN = 4


class Hold:
    """The environments of one `Seats` share it. With `fixed`, it is always that many steps."""

    def __init__(self, fixed: float | None) -> None:
        self._fixed = fixed
        self.released = 0
        """How many held steps have been given out."""
        self.longest_delay = 0
        """The most steps that have passed between an agent's leaving and a reward for it."""

    @property
    def steps(self) -> float:
        if self._fixed is not None:
            return self._fixed
        least = FIRST_HOLD if self.released < FIRST_LEAVERS else 0
        return max(least, _MARGIN * self.longest_delay)


def too_late(agent: object, delay: int) -> ConfigError:
    return ConfigError(
        f"the game paid the agent {agent!r}, which had left, and whose last step was already "
        "given out to learn from; set env.late_reward_steps to the game's longest delay in "
        f"steps, which is {delay} or more"
    )
