"""The opponents that a run is evaluated against, in a game of two players. None has a network."""

import functools
import math
from typing import Any

import numpy as np

import asyncrl
from asyncrl.agents.selfplay.games.contract import Rules
from asyncrl.agents.selfplay.games.spiel import SpielGame
from asyncrl.agents.selfplay.settings import Settings

_EXPLORATION = 2.0
_LARGEST_SOLVED = 200_000  # positions
_SHOWN_WHOLE = frozenset(
    {"breakthrough", "clobber", "connect_four", "dots_and_boxes", "hex", "mnk", "nim"}
    | {"python_tic_tac_toe", "tic_tac_toe"}
)
"""OpenSpiel's games whose text, player and legal moves tell all that matters of a state.

In others, such as Go, a pass or an earlier position may count too. There a state is its moves.
"""


def opponent_move(rules: Rules, state: Any, settings: Settings, rng: np.random.Generator) -> int:
    if settings.eval_opponent == "random":
        return int(rng.choice(rules.legal_moves(state)))
    if settings.eval_opponent == "perfect":
        return int(rng.choice(_solver_of(rules).best_moves(state)))
    # OpenSpiel's own search crashes the process when its game is written in Python.
    if isinstance(rules.game, SpielGame) and type(state).__module__.startswith("pyspiel"):
        return _spiels_mcts(rules.game, state, settings.eval_playouts, rng)
    return _mcts(rules, state, settings.eval_playouts, rng)


def _spiels_mcts(game: SpielGame, state: Any, playouts: int, rng: np.random.Generator) -> int:
    import pyspiel

    seed = int(rng.integers(1 << 31))
    evaluator = pyspiel.RandomRolloutEvaluator(1, seed)
    bot = pyspiel.MCTSBot(game.spiel, evaluator, _EXPLORATION, playouts, 100, True, seed, False)
    return bot.step(state)


def _mcts(rules: Rules, root: Any, playouts: int, rng: np.random.Generator) -> int:
    """UCT with random playouts. A node is named by its moves from the root."""
    visits: dict[tuple[int, ...], int] = {(): 1}
    returns: dict[tuple[int, ...], float] = {}

    def bound(way: tuple[int, ...], parents_visits: int) -> float:
        if way not in returns:
            return math.inf
        exploration = math.sqrt(math.log(parents_visits) / visits[way])
        return returns[way] / visits[way] + _EXPLORATION * exploration

    for _ in range(playouts):
        state, is_in_tree = root, True
        way: tuple[int, ...] = ()
        path = []
        while (outcome := rules.outcome(state)) is None:
            moves = rng.permutation(rules.legal_moves(state)).tolist()
            if is_in_tree:
                total = 1 + sum(visits.get((*way, move), 0) for move in moves)
                moves.sort(key=lambda move: -bound((*way, move), total))
                path.append(((*way, moves[0]), rules.player(state)))
                is_in_tree = path[-1][0] in returns
            state, steps = rules.step(state, moves[0], rng)
            way += tuple(steps)
        for way, player in path:
            visits[way] = visits.get(way, 0) + 1
            returns[way] = returns.get(way, 0.0) + (-outcome if player else outcome)
    return max(rules.legal_moves(root), key=lambda move: visits.get((move,), 0))


class _Solver:
    """An exhaustive search, which keeps the value of each state that it has seen."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._values: dict[Any, float] = {}
        self._is_spiels = isinstance(rules.game, SpielGame)
        self._is_shown_whole = (
            isinstance(rules.game, SpielGame)
            and type(rules.game.spiel).__module__.startswith(("pyspiel", "open_spiel"))
            and rules.game.spiel.get_type().short_name in _SHOWN_WHOLE
        )

    def best_moves(self, state: Any) -> list[int]:
        rules = self._rules
        moves = rules.legal_moves(state)
        sign = 1 - 2 * rules.player(state)
        try:
            values = [sign * self._value(rules.play(state, move)) for move in moves]
        except RecursionError:
            raise _unsolvable("its games are too long, or its states repeat") from None
        return [move for move, value in zip(moves, values, strict=True) if value == max(values)]

    def _value(self, state: Any) -> float:
        """The state's value for player 0, under perfect play."""
        rules = self._rules
        if (outcome := rules.outcome(state)) is not None:
            return outcome
        key = self._name_of(state)
        if key not in self._values:
            if len(self._values) > _LARGEST_SOLVED:
                raise _unsolvable(f"it has over {_LARGEST_SOLVED:,} states")
            self._values[key] = self._worked_out(state)
        return self._values[key]

    def _worked_out(self, state: Any) -> float:
        rules = self._rules
        if (chances := rules.chances(state)) is not None:
            return sum(p * self._value(rules.play(state, n)) for n, p in enumerate(chances) if p)
        sign = 1 - 2 * rules.player(state)
        best = -math.inf
        for move in rules.legal_moves(state):
            best = max(best, sign * self._value(rules.play(state, move)))
            if best == 1:  # Nothing is better than a win.
                break
        return sign * best

    def _name_of(self, state: Any) -> Any:
        """A key that two states share only if they have the same value."""
        if self._is_shown_whole:
            return state.current_player(), str(state), tuple(state.legal_actions())
        return tuple(state.history()) if self._is_spiels else state


_solver_of = functools.cache(_Solver)


def _unsolvable(cause: str) -> asyncrl.ConfigError:
    return asyncrl.ConfigError(f'this game cannot be solved: {cause}; set eval_opponent to "mcts"')
