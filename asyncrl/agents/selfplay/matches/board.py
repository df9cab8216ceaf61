"""A game of two players."""

from typing import Any

import numpy as np

import asyncrl
from asyncrl import search
from asyncrl.agents.selfplay.games.contract import Playthrough
from asyncrl.agents.selfplay.matches.match import (
    Evaluator,
    Match,
    Played,
    Targets,
    below,
    draw_simulations,
    greedy_move,
)
from asyncrl.agents.selfplay.matches.opponents import opponent_move

_Q_SCALE = 0.25  # for results of ±1, which need no rescaling
_SOFTENING = 4


class Board(Match):
    async def training_game(
        self, model: asyncrl.ModelHandle, opponent: asyncrl.ModelHandle, rng: np.random.Generator
    ) -> Played:
        """`model` moves first after the opening.

        If it is the `opponent` too, it plays both sides.
        """
        rules, settings = self.rules, self._settings
        game = Playthrough(rules, self._opening(rng), rng)
        evaluator = Evaluator(rules, model)
        seat = game.player if game.outcome is None else 0  # Chance alone may have ended it.
        targets = Targets(rules, settings)
        estimates = []
        searched = 0
        subtree = None
        while game.outcome is None:
            if opponent is not model and game.player != seat:
                subtree = below(subtree, game.make(await greedy_move(rules, opponent, game.state)))
                continue
            rules.legal_moves(game.state)  # It raises if there is none, and says why.
            simulations, is_full = draw_simulations(settings, rng)
            found = await search.gumbel(
                subtree or await evaluator.node(game.state),
                evaluator.expand,
                simulations,
                rng,
                considered=settings.considered,
                scale=_Q_SCALE,
                rescale=False,
            )
            searched += 1
            if is_full:
                targets.add(rules.inputs(game.state), found.policy, game.player)
                estimate = float(found.q[found.action])
                estimates.append(-estimate if game.player else estimate)
            subtree = below(found if settings.reuse_tree else None, game.make(found.action))
        result = -game.outcome if seat else game.outcome
        values = lambda_returns(estimates, game.outcome, settings.value_lambda)
        return Played(targets.positions(values), searched, result)

    async def arena_game(
        self, model: asyncrl.ModelHandle, opponent: asyncrl.ModelHandle, seed: int
    ) -> float:
        rng = np.random.default_rng(seed)
        game = Playthrough(self.rules, self._opening(rng), rng)
        while game.outcome is None:
            game.make(await greedy_move(self.rules, opponent if game.player else model, game.state))
        return game.outcome

    async def evaluation_game(
        self, model: asyncrl.ModelHandle, rng: np.random.Generator, number: int
    ) -> dict[str, float]:
        game = Playthrough(self.rules, self.rules.start(rng), rng)
        seat = number % 2
        while game.outcome is None:
            if game.player == seat:
                game.make(await self.choose(model, game.state))
            else:
                game.make(opponent_move(self.rules, game.state, self._settings, rng))
        result = -game.outcome if seat else game.outcome
        return {"return": result, "wins": result > 0, "draws": result == 0, "losses": result < 0}

    async def choose(self, model: asyncrl.ModelHandle, state: Any) -> int:
        return await self.move(model, state, self._settings.eval_simulations)

    async def move(self, model: asyncrl.ModelHandle, state: Any, simulations: int) -> int:
        """Search by pUCT on a softened prior, which finds replies that the policy misses.

        Gumbel search gives better targets from few simulations, but trusts the network more.
        """
        if not simulations:
            return await greedy_move(self.rules, model, state)
        evaluator = Evaluator(self.rules, model, _SOFTENING)
        root = await evaluator.node(state)
        return (await search.puct(root, evaluator.expand, simulations)).action

    def _opening(self, rng: np.random.Generator) -> Any:
        """A state after some random moves, so that games differ."""
        rules = self.rules
        state = rules.start(rng)
        for _ in range(rng.integers(self._settings.opening_moves + 1)):
            if rules.outcome(state) is None:  # Chance alone may have ended it.
                child, _ = rules.step(state, int(rng.choice(rules.legal_moves(state))), rng)
                state = child if rules.outcome(child) is None else state
        return state


def lambda_returns(estimates: list[float], outcome: float, weight: float) -> list[float]:
    """For each turn, its search's estimate blended with the next turn's target, as in TD(λ).

    With a `weight` of 1, each is the outcome. All of a game's positions then have one label, which
    a network can learn by heart.
    """
    returns = []
    target = outcome
    for estimate in reversed(estimates):
        target = (1 - weight) * estimate + weight * target
        returns.append(target)
    return returns[::-1]
