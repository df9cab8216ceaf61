"""Catch: move a paddle under a falling ball."""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

Board = NDArray[np.float32]
_PIXELS = 24  # a cell's side in a picture


class Catch(gymnasium.Env[Board, Any]):
    """Actions are left, stay and right. The last step pays 1 for a catch and −1 for a miss."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, rows: int = 10, columns: int = 5, render_mode: str | None = None) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 1, (rows, columns), np.float32)
        self.action_space = gymnasium.spaces.Discrete(3)
        self.render_mode = render_mode
        self._rows, self._columns = rows, columns

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Board, dict[str, Any]]:
        super().reset(seed=seed)
        self._height, self._ball = 0, int(self.np_random.integers(self._columns))
        self._paddle = self._columns // 2
        return self._board(), {}

    def step(self, action: Any) -> tuple[Board, float, bool, bool, dict[str, Any]]:
        self._paddle = min(max(self._paddle + int(action) - 1, 0), self._columns - 1)
        self._height += 1
        landed = self._height == self._rows - 1
        reward = (1.0 if self._paddle == self._ball else -1.0) if landed else 0.0
        return self._board(), reward, landed, False, {}

    def render(self) -> Any:
        return np.kron(self._board()[..., None], np.full((_PIXELS, _PIXELS, 3), 255)).astype("u1")

    def _board(self) -> Board:
        board = np.zeros((self._rows, self._columns), np.float32)
        board[self._height, self._ball] = board[-1, self._paddle] = 1
        return board
