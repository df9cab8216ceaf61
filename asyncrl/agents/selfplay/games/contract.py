"""What self-play asks of a game, and playing one, with its moves of chance."""

import math
from collections.abc import Iterable
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

import asyncrl

Inputs: TypeAlias = tuple[Any, ...]
"""The arguments of one model call. The first is the observation."""
Policy: TypeAlias = NDArray[np.float32]

LONGEST_GAME = 20_000
"""A game with more moves than this is assumed to go round in circles."""


class Game(Protocol):
    """docs/own-games.md describes these, and the methods that a game may leave out."""

    players: int
    moves: int

    def start(self, rng: np.random.Generator) -> Any: ...
    def legal(self, state: Any) -> Any: ...
    def play(self, state: Any, move: int) -> Any: ...
    def outcome(self, state: Any) -> float | None: ...
    def observe(self, state: Any) -> Any: ...


class Rules:
    """A game, with a default for each method that it leaves out."""

    def __init__(self, game: Game) -> None:
        self.game = game
        self.players, self.moves = game.players, int(game.moves)
        self.legal, self.play = game.legal, game.play
        self.player = game.player if game.players == 2 else lambda _: 0  # type: ignore[attr-defined]
        self.has_chance = hasattr(game, "chances")
        self.chances = getattr(game, "chances", lambda _: None)
        self.show = getattr(game, "show", str)
        self.name_of_move = getattr(game, "name_of_move", lambda _, move: str(move))

    def outcome(self, state: Any) -> float | None:
        if (outcome := self.game.outcome(state)) is None:
            return None
        if not (abs(outcome) <= 1 if self.players == 2 else math.isfinite(outcome)):
            wanted = "a result in [-1, 1]" if self.players == 2 else "a finite score"
            raise asyncrl.ConfigError(f"settings.game's outcome gave {outcome}, and not {wanted}")
        return float(outcome)

    def inputs(self, state: Any) -> Inputs:
        return (self.game.observe(state),)

    def legal_moves(self, state: Any) -> list[int]:
        if not (moves := np.flatnonzero(self.legal(state)).tolist()):
            raise asyncrl.ConfigError(
                "settings.game's legal allows no move where its outcome is None; end the game "
                f"there, or give the player a move that passes. The state is:\n{self.show(state)}"
            )
        return moves

    def endless(self, state: Any) -> asyncrl.ConfigError:
        return asyncrl.ConfigError(
            f"settings.game's outcome is still None after {LONGEST_GAME:,} moves; end the game "
            f"after some number of them. The state is:\n{self.show(state)}"
        )

    def start(self, rng: np.random.Generator) -> Any:
        """The first state in which a player moves."""
        return self._after_chance(self.game.start(rng), rng, [])

    def step(self, state: Any, move: int, rng: np.random.Generator) -> tuple[Any, list[int]]:
        """The next state in which a player moves, and the moves to it, with chance's."""
        way = [move]
        return self._after_chance(self.play(state, move), rng, way), way

    def _after_chance(self, state: Any, rng: np.random.Generator, way: list[int]) -> Any:
        while self.outcome(state) is None and (chances := self.chances(state)) is not None:
            chances = np.asarray(chances, np.float64)
            way.append(int(rng.choice(len(chances), p=chances / chances.sum())))
            state = self.play(state, way[-1])
        return state

    def equivalents(self, inputs: Inputs, policy: Policy) -> Iterable[tuple[Inputs, Policy]]:
        """The pair itself, and the game's symmetries of it."""
        yield inputs, policy
        if symmetries := getattr(self.game, "symmetries", None):
            for observation, turned in symmetries(inputs[0], policy):
                if not (np.array_equal(turned, policy) and are_equal(observation, inputs[0])):
                    yield (observation, *inputs[1:]), turned


class Playthrough:
    """One game in progress. Until it has an `outcome`, a player is to move in its `state`."""

    def __init__(self, rules: Rules, state: Any, rng: np.random.Generator) -> None:
        self.state, self.outcome = state, rules.outcome(state)
        self._rules = rules
        self._rng = rng
        self._moves = 0

    @property
    def player(self) -> int:
        return self._rules.player(self.state)

    def make(self, move: int) -> list[int]:
        """Make a move. Returns it, followed by the moves of chance."""
        self.state, way = self._rules.step(self.state, move, self._rng)
        self.outcome = self._rules.outcome(self.state)
        self._moves += 1
        if self._moves > LONGEST_GAME:
            raise self._rules.endless(self.state)
        return way


def are_equal(one: Any, other: Any) -> bool:
    """Whether two nests have the same encoding: equal values, dtypes and order of keys."""
    return asyncrl.to_bytes(one) == asyncrl.to_bytes(other)
