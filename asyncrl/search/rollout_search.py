"""Valuing moves by letting the policy play on, in games whose players move at once."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from asyncrl.concurrency.tasks import all_of
from asyncrl.nests.nest import Array, Nest, leaves, map_leaves

T = TypeVar("T")
Candidate: TypeAlias = Mapping[int, Any]
"""Some players' first moves."""
Policy: TypeAlias = Callable[..., Awaitable[tuple[Any, Array]]]
Value: TypeAlias = Callable[[Nest], Awaitable[Array]]


class Game(Protocol):
    def copy(self, state: Any) -> Any: ...

    def encode(self, state: Any) -> Nest:
        """The one argument of the policy and of the value function."""

    def legal(self, state: Any) -> Array:
        """(players, actions) of bool. A player with no legal action gets the move None.

        A game whose policy samples its moves needs none.
        """

    def step(self, state: Any, moves: list[Any]) -> bool:
        """Apply a move for each player, in place. Returns whether this counts towards the depth."""

    def outcome(self, state: Any) -> Array | None:
        """(players,): the true values of a finished game. None while it goes on."""

    def scores(self, state: Any) -> Array:
        """(players,): the scores so far. Only `mix` needs them."""


@dataclass(frozen=True)
class Estimates:
    values: Array
    """(candidates, players): the mean over the copies."""
    seconds: dict[str, float]
    """For "encoding", "environment" and "scoring", and the rest of the wall time as "model"."""


async def rollouts(
    game: Game,
    state: Any,
    candidates: Sequence[Candidate],
    policy: Policy,
    rng: np.random.Generator,
    *,
    value: Value | None = None,
    policy_samples: bool = False,
    copies: int = 16,
    depth: int = 3,
    temperature: float = 1.0,
    top_p: float = 1.0,
    accumulate: float = 0.0,
    mix: float = 0.0,
) -> Estimates:
    """Play `copies` games for each candidate, which gives some players' first moves.

    `policy` returns logits (players, actions) and values (players,). With `policy_samples` it also
    gets `temperature` and `top_p`, and returns each player's move in place of the logits.

    After the first step it plays `depth` steps that count. An unfinished game is then valued by
    `value`, or else by the policy. Each of the policy's values on the way takes the share
    `accumulate` of the weight that is left. The result is (1 − `mix`) · estimate + `mix` ·
    score² / Σ score².
    """
    check_options(copies, depth, temperature, top_p, accumulate, mix)
    first_legal = None if policy_samples else np.asarray(game.legal(state), bool)
    if first_legal is not None:
        _check_candidates(candidates, first_legal)
    sampling = {"temperature": float(temperature), "top_p": float(top_p)} if policy_samples else {}
    seconds = dict.fromkeys(("encoding", "model", "environment", "scoring"), 0.0)

    def timed(phase: str, function: Callable[..., T], *args: Any) -> T:
        start = time.perf_counter()
        result = function(*args)
        seconds[phase] += time.perf_counter() - start
        return result

    def ask(copy: Any) -> Awaitable[tuple[Any, Array]]:
        return policy(timed("encoding", game.encode, copy), **sampling)

    async def choose(copy: Any, rng: np.random.Generator) -> tuple[list[Any], Array]:
        answer, values = await ask(copy)
        if policy_samples:
            return _by_player(answer, len(values)), values
        legal = timed("environment", game.legal, copy)
        return sample_moves(answer, legal, temperature, top_p, rng), values

    async def first_moves(copy: Any, forced: Candidate, rng: np.random.Generator) -> list[Any]:
        if first_legal is not None and set(np.flatnonzero(first_legal.any(1))) <= set(forced):
            return [forced.get(player) for player in range(len(first_legal))]
        moves, _ = await choose(copy, rng)
        if policy_samples and (others := set(forced) - set(range(len(moves)))):
            raise ValueError(f"a candidate moves the player {others.pop()!r}, of {len(moves)}")
        return [forced.get(player, move) for player, move in enumerate(moves)]

    async def play(forced: Candidate, rng: np.random.Generator) -> Array:
        copy = timed("environment", game.copy, state)
        moves = await first_moves(copy, forced, rng)
        timed("environment", game.step, copy, moves)
        gathered = np.zeros(len(moves))
        weight = 1.0
        steps = 0
        while (estimate := timed("scoring", game.outcome, copy)) is None and steps < depth:
            moves, values = await choose(copy, rng)
            gathered = gathered + weight * accumulate * values
            weight = weight * (1 - accumulate)
            if timed("environment", game.step, copy, moves):
                steps += 1
        if estimate is None:
            if value:
                last = await value(timed("encoding", game.encode, copy))
            else:
                _, last = await ask(copy)
            estimate = gathered + weight * np.asarray(last)
        if not mix:
            return estimate
        return (1 - mix) * np.asarray(estimate) + mix * _shares(timed("scoring", game.scores, copy))

    started = time.perf_counter()
    # A generator for each copy, so that the order of the replies changes nothing.
    plays = (play(forced, own) for forced in candidates for own in rng.spawn(copies))
    estimates = await all_of(plays)
    players = len(estimates[0]) if estimates else 0 if first_legal is None else len(first_legal)
    results = np.reshape(estimates, (len(candidates), copies, players))
    seconds["model"] = time.perf_counter() - started - sum(seconds.values())
    return Estimates(results.mean(1), seconds)


def check_options(
    copies: int, depth: int, temperature: float, top_p: float, accumulate: float, mix: float
) -> None:
    if copies < 1 or depth < 0 or not temperature >= 0 or not 0 < top_p <= 1:
        raise ValueError(f"out of range: {copies=}, {depth=}, {temperature=} or {top_p=}")
    if not (0 <= accumulate <= 1 and 0 <= mix <= 1):
        raise ValueError(f"out of range: {accumulate=} or {mix=}")


def _check_candidates(candidates: Sequence[Candidate], legal: Array) -> None:
    for forced in candidates:
        for player, move in forced.items():
            if move not in np.flatnonzero(legal[player]):
                raise ValueError(f"the move {move!r} is not legal for player {player}")


def _by_player(moves: Nest, players: int) -> list[Any]:
    """Each player's move, from a list of moves or from a nest with a row for each player."""
    if isinstance(moves, list):
        if len(moves) != players:
            raise ValueError(f"the policy gave {len(moves)} moves, and {players} players' values")
        return moves
    for leaf in leaves(moves):
        if np.shape(leaf)[:1] != (players,):
            raise ValueError(
                f"the policy's moves must be a list, or have a row for each of {players} players "
                f"in each array, but one has the shape {np.shape(leaf)}"
            )
    return [map_leaves(itemgetter(player), moves) for player in range(players)]


def sample_moves(
    logits: Array, legal: Array, temperature: float, top_p: float, rng: np.random.Generator
) -> list[int | None]:
    """Draw a legal move for each player, by nucleus (`top_p`) sampling."""
    moves: list[int | None] = []
    for row, allowed in zip(np.asarray(logits, np.float64), legal, strict=True):
        (actions,) = np.nonzero(allowed)
        actions = actions[np.argsort(-row[actions], kind="stable")]
        if len(actions) > 1 and temperature:
            running = np.exp((row[actions] - row[actions[0]]) / temperature).cumsum()
            kept = running[running.searchsorted(top_p * running[-1])]
            actions = actions[running.searchsorted(rng.random() * kept) :]
        moves.append(int(actions[0]) if len(actions) else None)
    return moves


def _shares(scores: Array) -> Array:
    squares = np.square(scores, dtype=np.float64)
    return squares / squares.sum() if squares.any() else np.full(len(squares), 1 / len(squares))
