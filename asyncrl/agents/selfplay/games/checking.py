"""Checking a user's game against the contract before the run starts, by playing it at random."""

import itertools
import numbers
from typing import Any

import numpy as np

import asyncrl
from asyncrl.agents.selfplay.games.contract import LONGEST_GAME, Playthrough, Rules
from asyncrl.agents.user_errors import raised

_METHODS = "start", "legal", "play", "outcome", "observe"
_CHECKED_MOVES = 300  # after which no further game is begun


def check_members(game: Any) -> None:
    players = getattr(game, "players", None)
    moves = getattr(game, "moves", None)
    if not isinstance(players, numbers.Integral) or players not in (1, 2):
        raise _broken("players", f"must be 1 or 2, not {players!r}")
    if not isinstance(moves, numbers.Integral) or moves < 1:
        raise _broken("moves", f"must be how many moves there are, not {moves!r}")
    needed = [*_METHODS, "player"] if players == 2 else _METHODS
    if lacking := [name for name in needed if not callable(getattr(game, name, None))]:
        raise asyncrl.ConfigError(f"settings.game has no method {' and no '.join(lacking)}")


def check_game(rules: Rules, needs_arrays: bool, needs_hashes: bool) -> None:
    """`needs_arrays` is true unless the network collates. The perfect opponent `needs_hashes`."""
    trial = _Trial(rules, needs_arrays, needs_hashes)
    while trial.moves_made < _CHECKED_MOVES:
        trial.play_a_game()
    rng = np.random.default_rng(0)
    for place in (0, -1):  # A greedy player may go round in circles that a random one leaves.
        game = Playthrough(rules, rules.start(rng), rng)
        while game.outcome is None:
            game.make(rules.legal_moves(game.state)[place])


class _Trial:
    def __init__(self, rules: Rules, needs_arrays: bool, needs_hashes: bool) -> None:
        self.moves_made = 0
        self._rules = rules
        self._needs_arrays = needs_arrays
        self._needs_hashes = needs_hashes
        self._rng = np.random.default_rng(0)
        self._first: Any = None
        """The first observation."""

    def play_a_game(self) -> None:
        state = self._call("start", self._rng)
        for count in itertools.count():
            if self._is_over(state):
                break
            if count == LONGEST_GAME:
                raise _broken("outcome", f"is still None after {count:,} random moves; set a limit")
            state = self._after_a_move(state)
            self.moves_made += 1
        if not count:
            raise _broken("start", "gave a state in which the game is over: outcome is not None")

    def _is_over(self, state: Any) -> bool:
        if self._needs_hashes:
            try:
                hash(state)
            except TypeError as error:
                raise asyncrl.ConfigError(
                    f'settings.eval_opponent = "perfect" needs hashable states: {error}'
                ) from None
        outcome = self._call("outcome", state)
        if isinstance(outcome, bool | np.bool_) or not isinstance(outcome, numbers.Real | None):
            raise _broken("outcome", f"must give None or a number, not {outcome!r}")
        return self._rules.outcome(state) is not None

    def _after_a_move(self, state: Any) -> Any:
        before = self._looks_of(state)
        chances = self._chances(state)
        if chances is None:
            chances = self._legal(state) / np.count_nonzero(self._legal(state))
            self._check_symmetries(self._observation(state), np.float32(chances))
        move = int(self._rng.choice(len(chances), p=chances))
        after = self._call("play", state, move)
        if after is None:
            raise _broken("play", "gave None; it must return the next state")
        if self._is_over(state) or self._looks_of(state) != before:
            raise _broken("play", "changed the state that it was given; copy it, and change that")
        self._check_repeats(after, self._call("play", state, move))
        return after

    def _check_repeats(self, one: Any, other: Any) -> None:
        if self._looks_of(one) != self._looks_of(other):
            raise _broken(
                "play",
                "gave two different states for the same move; a search cannot plan for that, "
                "so put the draw in a state of its own, with `chances`",
            )
        if self._needs_hashes and len({one, other}) > 1:
            raise asyncrl.ConfigError(
                'settings.eval_opponent = "perfect" needs states that are equal when they are '
                "alike, such as tuples or frozen dataclasses"
            )

    def _looks_of(self, state: Any) -> bytes:
        """Everything that self-play can see of a state, as bytes to compare."""
        if self._is_over(state):
            return asyncrl.to_bytes(self._rules.outcome(state))
        if (chances := self._chances(state)) is not None:
            return asyncrl.to_bytes(chances)
        return asyncrl.to_bytes([self._player(state), self._legal(state), self._observation(state)])

    def _chances(self, state: Any) -> Any:
        if not hasattr(self._rules.game, "chances"):
            return None
        if (given := self._call("chances", state)) is None:
            return None
        chances = _as_array(given)
        if chances.ndim != 1 or not (abs(chances.sum() - 1) < 1e-4 and chances.min() >= 0):
            raise _broken("chances", f"must give None, or probabilities that sum to 1: {given!r}")
        return chances / chances.sum()

    def _player(self, state: Any) -> int:
        player = self._call("player", state) if self._rules.players == 2 else 0
        if not isinstance(player, numbers.Integral) or player not in (0, 1):
            raise _broken("player", f"must give 0 or 1, not {player!r}")
        return int(player)

    def _legal(self, state: Any) -> Any:
        given = self._call("legal", state)
        moves = self._rules.moves
        mask = _as_array(given)
        if mask.shape != (moves,) or not np.isin(mask, (0, 1)).all():
            raise _broken(
                "legal",
                f"must give a mask of shape ({moves},), with a flag for each move; "
                f"it gave shape {mask.shape}: {given!r:.200}",
            )
        self._rules.legal_moves(state)
        return mask

    def _observation(self, state: Any) -> Any:
        return self._checked("observe", self._call("observe", state))

    def _checked(self, method: str, observation: Any) -> Any:
        if not self._needs_arrays:
            try:
                return asyncrl.from_bytes(asyncrl.to_bytes(observation))
            except (TypeError, ValueError, asyncrl.Error) as error:
                raise _broken(method, f"must give a nest of arrays: {error}") from None
        if not isinstance(observation, np.ndarray) or observation.dtype.kind not in "biuf":
            raise _broken(
                method,
                f"must give a NumPy array of numbers, not {observation!r:.200}; "
                "a nest needs a settings.network with `collate`",
            )
        self._first = observation.copy() if self._first is None else self._first
        if observation.dtype != self._first.dtype:
            raise _broken(method, f"gave the dtype {observation.dtype} after {self._first.dtype}")
        if observation.shape != self._first.shape:
            raise _broken(
                method,
                f"gave the shape {observation.shape} after {self._first.shape}; "
                "shapes that vary need a settings.network with `collate`",
            )
        if not np.isfinite(observation).all():
            raise _broken(method, "gave an array with NaN or infinity")
        return observation.copy()

    def _check_symmetries(self, observation: Any, policy: Any) -> None:
        if not hasattr(self._rules.game, "symmetries"):
            return
        try:
            pairs = [(a, b) for a, b in self._rules.game.symmetries(observation, policy)]
        except Exception as error:
            raise raised("taking the pairs of settings.game's symmetries", error) from None
        for turned_observation, turned in pairs:
            self._checked("symmetries", turned_observation)
            turned = _as_array(turned)
            if turned.shape != policy.shape or not np.allclose(np.sort(turned), np.sort(policy)):
                raise _broken(
                    "symmetries",
                    f"must reorder the policy, of shape {policy.shape}; "
                    f"it gave shape {turned.shape} and a sum of {turned.sum():.3g}",
                )

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._rules.game, method)(*arguments)
        except Exception as error:
            raise raised(f"settings.game's {method}", error) from None


def _as_array(values: Any) -> Any:
    """The values as an array. Anything that is not numbers becomes NaN, which fails every check."""
    try:
        return np.asarray(values, np.float64)
    except (TypeError, ValueError):
        return np.array(np.nan)


def _broken(member: str, fault: str) -> asyncrl.ConfigError:
    return asyncrl.ConfigError(f"settings.game's {member} {fault}")
