"""How long a leaving agent's last step is held back, so that late rewards can be added to it.

A held step ages, so a game that never pays late should not wait. Only play can tell which kind a
game is. So the first leavers wait long, and the rest as long as those have shown to be needed. A
reward that still comes too late is refused, and never dropped.
"""

from asyncrl.errors import ConfigError

_FIRST_LEAVERS = 256
_FIRST_HOLD = 1000  # steps
_MARGIN = 4
SPARE_SEATS = 64
"""The most seats of one game that are held for longer than `needed`, while agents join."""


class Hold:
    """The environments of one `Seats` share it. With `fixed`, it is always that many steps."""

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


def too_late(agent: object, delay: int) -> ConfigError:
    return ConfigError(
        f"the game paid the agent {agent!r} at step {delay} after it left, when its last step had "
        "been given out to learn from; set env.late_reward_steps to the longest delay that the "
        f"game can have, or try {_MARGIN * delay}; a run can be resumed with it"
    )
