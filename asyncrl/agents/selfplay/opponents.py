"""Whom a board-game agent is evaluated against."""

from collections.abc import Callable
from typing import Any

import numpy as np

import asyncrl

Opponent = Callable[[Any, np.random.Generator], int]

_MCTS_SIMULATIONS = 100
_LARGEST_SOLVED = 200_000  # positions
_solved: dict[tuple[str, int, str], float] = {}


def opponent_named(name: str) -> Opponent:
    return {"random": _random, "mcts": _mcts, "perfect": _perfect}[name]


def _random(state: Any, rng: np.random.Generator) -> int:
    return int(rng.choice(state.legal_actions()))


def _mcts(state: Any, rng: np.random.Generator) -> int:
    """OpenSpiel's own, with random playouts."""
    import pyspiel

    seed = int(rng.integers(1 << 31))
    playouts = pyspiel.RandomRolloutEvaluator(1, seed)
    bot = pyspiel.MCTSBot(state.get_game(), playouts, 2, _MCTS_SIMULATIONS, 100, True, seed, False)
    return bot.step(state)


def _perfect(state: Any, rng: np.random.Generator) -> int:
    """Any one of the best moves, by exhaustive search."""
    actions, sign = state.legal_actions(), 1 - 2 * state.current_player()
    values = np.array([sign * _value(state.child(action)) for action in actions])
    return actions[rng.choice(np.flatnonzero(values == values.max()))]


def _value(state: Any) -> float:
    """For player 0."""
    if state.is_terminal():
        return state.returns()[0]
    key = str(state.get_game()), state.current_player(), str(state)
    if key not in _solved:
        if len(_solved) > _LARGEST_SOLVED or state.is_chance_node():
            raise asyncrl.ConfigError('this game cannot be solved; set eval_opponent to "mcts"')
        best = min if state.current_player() else max
        _solved[key] = best(_value(state.child(action)) for action in state.legal_actions())
    return _solved[key]
