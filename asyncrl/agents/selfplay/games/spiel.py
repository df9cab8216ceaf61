"""OpenSpiel's games of two players who take turns, with perfect information."""

import difflib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import asyncrl
from asyncrl.agents.selfplay.games.contract import Policy, Rules


class SpielGame:
    """An OpenSpiel game, with who is to move added to its observation.

    That is one more plane if the observation is planes and not `is_flat`. Otherwise it is one more
    number.
    """

    players = 2

    def __init__(self, spiel: Any, is_flat: bool = False, symmetries: bool = False) -> None:
        from open_spiel.python.observation import make_observation

        _check_kind(spiel)
        self.spiel = spiel
        self.moves = spiel.num_distinct_actions()
        self._view = make_observation(spiel)
        self._span = spiel.max_utility() - spiel.min_utility()
        self._has_chance = spiel.max_chance_outcomes() > 0
        self.shape = tuple(spiel.observation_tensor_shape())
        """The shape of OpenSpiel's own observation tensor."""
        size = len(self._view.tensor)
        has_planes = len(self.shape) == 3 and not is_flat
        shape = (self.shape[0] + 1, *self.shape[1:]) if has_planes else (size + 1,)
        self._observations = [np.full(shape, player, np.float32) for player in (0, 1)]
        self._tensors = [observation.reshape(-1)[:size] for observation in self._observations]
        self._symmetries = symmetries_of(Rules(self)) if symmetries else []

    def start(self, rng: np.random.Generator) -> Any:
        return self.spiel.new_initial_state()

    def player(self, state: Any) -> int:
        return state.current_player()

    def legal(self, state: Any) -> list[int]:
        return state.legal_actions_mask()

    def play(self, state: Any, move: int) -> Any:
        return state.child(move)

    def outcome(self, state: Any) -> float | None:
        if not state.is_terminal():
            return None
        first, second = state.returns()
        return min(1.0, max(-1.0, (first - second) / self._span))

    def observe(self, state: Any) -> NDArray[np.float32]:
        """The observation, in a buffer that the next call reuses."""
        player = state.current_player()
        self._view.set_from(state, player)
        self._tensors[player][...] = self._view.tensor
        return self._observations[player]

    def chances(self, state: Any) -> NDArray[Any] | None:
        if not (self._has_chance and state.is_chance_node()):
            return None
        outcomes, chances = zip(*state.chance_outcomes(), strict=True)
        return np.bincount(outcomes, chances)

    def symmetries(self, observation: Any, policy: Policy) -> Iterator[tuple[Any, Policy]]:
        for symmetry in self._symmetries:
            yield symmetry.turn(observation), policy[symmetry.sources]

    def show(self, state: Any) -> str:
        return str(state)

    def name_of_move(self, state: Any, move: int) -> str:
        return state.action_to_string(move)


def is_spiel_game(game: Any) -> bool:
    """It does not import OpenSpiel. If the game is OpenSpiel's, that is imported already."""
    return isinstance(game, getattr(sys.modules.get("pyspiel"), "Game", ()))


@functools.cache
def load_game(name: str) -> Any:
    try:
        import pyspiel
    except ImportError:
        raise asyncrl.ConfigError(f"the game {name!r} needs asyncrl's extra [spiel]") from None
    short = name.partition("(")[0]
    if short.startswith("python_"):
        importlib.import_module("open_spiel.python.games")  # which registers them
    if short not in (known := pyspiel.registered_names()):
        (close,) = difflib.get_close_matches(short, [*known, "tsp"], 1, 0)
        raise asyncrl.ConfigError(
            f"OpenSpiel has no game {short!r}; did you mean {close!r}? "
            'Name a game of your own as "module:Class"'
        )
    try:
        game = pyspiel.load_game(name)
    except pyspiel.SpielError as error:
        raise asyncrl.ConfigError(f"cannot load the game {name!r}: {error}") from None
    _check_kind(game)
    return game


def _check_kind(game: Any) -> None:
    import pyspiel

    kind = game.get_type()
    kinds = pyspiel.GameType
    needs = {
        "two players": game.num_players() == 2,
        "turns": kind.dynamics == kinds.Dynamics.SEQUENTIAL,
        "perfect information": kind.information == kinds.Information.PERFECT_INFORMATION,
        "zero sum": kind.utility in (kinds.Utility.ZERO_SUM, kinds.Utility.CONSTANT_SUM),
        "an observation tensor": kind.provides_observation_tensor,
    }
    if lacking := [need for need, met in needs.items() if not met]:
        raise asyncrl.ConfigError(f"the game {kind.short_name!r} lacks {' and '.join(lacking)}")


# Symmetries, which OpenSpiel does not list

_TRIAL_GAMES = 20


class Symmetry(NamedTuple):
    turn: Callable[[Any], Any]
    """Turns or reflects an array whose last two axes are the board's."""
    sources: NDArray[np.int64]
    """For each move on the turned board, the move that it stands for."""


def symmetries_of(rules: Rules) -> list[Symmetry]:
    """Try each turn and reflection of the board, with moves that stand for cells or columns.

    A candidate is kept if random games and their images agree in every observation, legal move and
    result.
    """
    (observation,) = rules.inputs(rules.start(np.random.default_rng(0)))
    if observation.ndim != 3:
        return []
    _, height, width = observation.shape
    candidates = _candidates(height, width, rules.moves)
    return [one for one in candidates if all(_holds(one, rules, n) for n in range(_TRIAL_GAMES))]


def _candidates(height: int, width: int, moves: int) -> Iterator[Symmetry]:
    if moves == width:
        yield Symmetry(functools.partial(_turned, 0, True), np.arange(width)[::-1])
    if moves < height * width:
        return
    cells = np.arange(height * width).reshape(height, width)
    for quarters in range(0, 4, 1 if height == width else 2):
        for mirrors in (True, False) if quarters else (True,):
            turn = functools.partial(_turned, quarters, mirrors)
            # Any further moves, such as a pass, stay as they are.
            yield Symmetry(turn, np.append(turn(cells), np.arange(cells.size, moves)))


def _turned(quarters: int, mirrors: bool, board: Any) -> Any:
    return np.rot90(board[..., ::-1] if mirrors else board, quarters, (-2, -1))


def _holds(symmetry: Symmetry, rules: Rules, seed: int) -> bool:
    rng = np.random.default_rng(seed)
    images = symmetry.sources.argsort()
    state = image = rules.game.start(rng)
    while rules.outcome(state) is None and rules.outcome(image) is None:
        if rules.chances(state) is not None or rules.chances(image) is not None:
            return False
        observation, seen = (rules.game.observe(one).copy() for one in (state, image))
        legal = np.array(rules.legal(state))[symmetry.sources]
        if (symmetry.turn(observation) != seen).any() or (legal != rules.legal(image)).any():
            return False
        move = int(rng.choice(rules.legal_moves(state)))
        state = rules.play(state, move)
        image = rules.play(image, int(images[move]))
    return rules.outcome(state) == rules.outcome(image)
