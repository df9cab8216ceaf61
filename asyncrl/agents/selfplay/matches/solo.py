"""A game of one player with chance, which is played for the mean score.

A duel would reward the move that wins most often: a sure 5 beats a draw of 4 or 100 whenever that
gives 4. So there is no opponent here, and a node's value is the score that the network expects.
"""

import asyncio
from typing import Any, NamedTuple

import numpy as np

import asyncrl
from asyncrl import search
from asyncrl.agents.selfplay.games.contract import LONGEST_GAME, Rules
from asyncrl.agents.selfplay.matches.match import Played, Targets, draw_simulations, node_of
from asyncrl.agents.selfplay.matches.problem import Problem, Solution

_Q_SCALE = 0.5
_MOST_OUTCOMES = 32


class _Outcomes(NamedTuple):
    """The state of a chance node."""

    nodes: list[search.Node]


class Expectation:
    """Makes a search's nodes, so that luck does not decide between two moves.

    The tree draws one outcome at each visit of a chance node, and would miss a rare prize. So all
    outcomes are valued at once, and each has the reward that brings its value to their mean. That
    leaves each move's expected return as it is.
    """

    def __init__(self, rules: Rules, model: asyncrl.ModelHandle, rng: np.random.Generator) -> None:
        self._rules = rules
        self._model = model.method("scored")
        self._rng = rng

    async def node(self, state: Any) -> search.Node:
        if (score := self._rules.outcome(state)) is not None:
            return search.Node(state, value=score)
        logits, value = await self._model(*self._rules.inputs(state))
        return node_of(state, logits, value, self._rules.legal(state))

    async def expand(self, state: Any, move: int) -> search.Node:
        if isinstance(state, _Outcomes):
            return state.nodes[move]
        chances, states = zip(*self._after_chance(self._rules.play(state, move)), strict=True)
        if len(states) == 1:
            return await self.node(states[0])
        nodes = await asyncio.gather(*map(self.node, states))
        mean = np.average([node.value for node in nodes], weights=chances)
        evened = [node._replace(reward=mean - node.value) for node in nodes]
        return search.Node(_Outcomes(evened), chances=np.divide(chances, sum(chances)))

    def _after_chance(self, state: Any) -> list[tuple[float, Any]]:
        """The states in which chance may leave the game, with their probabilities."""
        rules = self._rules
        reached = []
        waiting = [(1.0, state)]
        for _ in range(LONGEST_GAME):
            draws = []
            for chance, one in waiting:
                if rules.outcome(one) is not None or (odds := rules.chances(one)) is None:
                    reached.append((chance, one))
                else:
                    draws += [(chance * p, (one, n)) for n, p in enumerate(odds) if p * chance]
            waiting = [(chance, rules.play(*draw)) for chance, draw in self._thinned(draws)]
            if sum(chance for chance, _ in waiting) < np.finfo(np.float32).eps:
                return self._thinned(reached)
        raise rules.endless(state)

    def _thinned(self, outcomes: list[tuple[float, Any]]) -> list[tuple[float, Any]]:
        """All of them, or an evenly spread sample that has their probability in all."""
        if len(outcomes) <= _MOST_OUTCOMES:
            return outcomes
        ends = np.cumsum([chance for chance, _ in outcomes])
        share = ends[-1] / _MOST_OUTCOMES
        drawn = ends.searchsorted(share * (np.arange(_MOST_OUTCOMES) + self._rng.random()))
        indices, counts = np.unique(drawn.clip(max=len(outcomes) - 1), return_counts=True)
        return [(share * n, outcomes[index][1]) for index, n in zip(indices, counts, strict=True)]


class Solo(Problem):
    async def training_game(
        self, model: asyncrl.ModelHandle, opponent: asyncrl.ModelHandle, rng: np.random.Generator
    ) -> Played:
        targets = Targets(self.rules, self._settings)

        async def choose(state: Any) -> int:
            simulations, is_full = draw_simulations(self._settings, rng)
            found = await self._search(Expectation(self.rules, model, rng), state, simulations, rng)
            if is_full:
                seen = self.rules.game.observe(state)
                targets.add((seen, seen, np.float32(1)), found.policy)  # A row as a duel has it.
            return found.action

        moves, score = await self._play_by(self.rules.start(rng), choose, rng)
        positions = targets.positions(1.0)
        positions["scores"] = np.full((len(positions["value"]), 2), score, np.float32)
        return Played(positions, len(moves), score)

    async def searched(
        self, model: asyncrl.ModelHandle, start: Any, greedy: Solution, rng: np.random.Generator
    ) -> Solution:
        """Play one game with search. The better of it and `greedy` may only be the luckier."""
        simulations = self._settings.eval_simulations
        (imagined,) = rng.spawn(1)

        async def choose(state: Any) -> int:
            return await self.checked_move(model, state, simulations, imagined)

        return await self._play_by(start, choose, rng)

    async def searched_move(
        self, model: asyncrl.ModelHandle, state: Any, simulations: int, rng: np.random.Generator
    ) -> int:
        return (await self._search(Expectation(self.rules, model, rng), state, simulations)).action

    async def _search(
        self, nodes: Expectation, state: Any, count: int, rng: np.random.Generator | None = None
    ) -> search.Result:
        self.rules.legal_moves(state)  # It raises if there is none, and says why.
        root = await nodes.node(state)
        considered = self._settings.considered
        return await search.gumbel(
            root, nodes.expand, count, rng, considered=considered, scale=_Q_SCALE
        )
