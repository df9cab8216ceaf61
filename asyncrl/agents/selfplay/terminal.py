"""`asyncrl play`: a person plays a run, in the terminal."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import asyncrl
from asyncrl.agents.selfplay.games.contract import Playthrough, Rules
from asyncrl.agents.selfplay.loading import match_of
from asyncrl.agents.selfplay.serving import bind_keys

Chooser = Callable[[Any], int]


class _Left(Exception):
    """The person ended the game early."""


def play_with_person(config: asyncrl.Config, checkpoint: asyncrl.Checkpoint, seat: int) -> None:
    """Play one game, with the person as player `seat`. The server runs in its own thread."""
    match = match_of(config.settings)
    key = config.settings.evaluated
    rules = match.rules
    rng = np.random.default_rng()
    with asyncrl.serve_blocking(trained=checkpoint) as server:
        bind_keys(server, config, [key])

        async def choose(state: Any) -> int:
            async with asyncrl.connect(server.local_address) as client:
                return await match.choose(client.model(key), state)

        def run(state: Any) -> int:
            move = asyncio.run(choose(state))
            print(f"The run plays {rules.name_of_move(state, move)}.")
            return move

        def person(state: Any) -> int:
            print(f"\n{rules.show(state)}")
            return _ask(rules, state)

        try:
            if rules.players == 2:
                sides = [run, person] if seat else [person, run]
                result = _play_out(rules, rules.start(rng), sides, rng)
                print(_verdict(-result if seat else result))
            else:
                start = rules.start(rng)
                yours, its = (_play_out(rules, start, [side], rng) for side in (person, run))
                print(f"You score {yours:.6g}, and the run {its:.6g}.")
                print(_verdict(round(yours - its, 9)))
        except _Left:
            print("You left the game.")


def _play_out(
    rules: Rules, state: Any, sides: Sequence[Chooser], rng: np.random.Generator
) -> float:
    game = Playthrough(rules, state, rng)
    while game.outcome is None:
        game.make(sides[game.player](game.state))
    print(f"\n{rules.show(game.state)}")
    return game.outcome


def _ask(rules: Rules, state: Any) -> int:
    """Ask until the answer is a legal move's name, or its number if that is unambiguous."""
    names = {move: rules.name_of_move(state, move) for move in rules.legal_moves(state)}
    by_text = {name.lower(): move for move, name in names.items()}
    is_unique = len(by_text) == len(names)
    labels = list(names.values())
    if not (is_unique and any(name.isdecimal() for name in labels)):
        by_text = (by_text if is_unique else {}) | {str(move): move for move in names}
        labels = [f"{move} ({name})" for move, name in names.items()]
    while True:
        print(f"Legal moves: {', '.join(labels)}")
        try:
            text = input("Your move (q to leave): ").strip()
        except EOFError:
            print()
            raise _Left from None
        if text.lower() in by_text:
            return by_text[text.lower()]
        if text.lower() in ("q", "quit"):
            raise _Left
        print(f"{text!r} is not a legal move.")


def _verdict(result: float) -> str:
    return "You win." if result > 0 else "You lose." if result < 0 else "It is a draw."
