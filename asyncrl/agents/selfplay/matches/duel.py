"""A game of one player without chance, as a duel: Play-to-Plan (Pirnay et al. 2023).

Two players solve the same instance, a move each in turn, and the higher score wins. A tie goes to
the first player, so copying the opponent does not pay. One player searches. Its tree goes through
the opponent's replies, and the value head sees both players' states.
"""

import math
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import numpy as np

import asyncrl
from asyncrl import search
from asyncrl.agents.selfplay.games.contract import Inputs, Playthrough, Rules
from asyncrl.agents.selfplay.matches.match import (
    Played,
    Targets,
    below,
    draw_simulations,
    node_of,
)
from asyncrl.agents.selfplay.matches.problem import Problem, Solution
from asyncrl.agents.selfplay.matches.rival import Rival

_Q_SCALE = 0.5  # With the search's 0.1, noise spoils so many moves that scores teach little.
_TIE = 1e-9  # The same score, added up in another order, may differ by this share.


class Turn(NamedTuple):
    own: Any
    """The searcher's state."""
    rival: Rival
    moves: tuple[int, ...]
    """The searcher's moves so far."""
    awaits_reply: bool = False


class Against:
    """The searcher's view of one duel. The states of its nodes are `Turn`s."""

    def __init__(
        self, rules: Rules, model: asyncrl.ModelHandle, is_first: bool, samples_replies: bool
    ) -> None:
        self._rules = rules
        self._model = model
        self.is_first = is_first
        self._samples_replies = samples_replies
        self.best = Solution((), -math.inf)
        """The best complete solution that any of the searches has reached."""

    def inputs(self, turn: Turn) -> Inputs:
        own = self._rules.game.observe(turn.own)
        return own, turn.rival.observation, np.float32(self.is_first)

    def result(self, score: float, rivals_score: float) -> float:
        is_tie = abs(score - rivals_score) <= _TIE * abs(score)
        return 1.0 if (self.is_first if is_tie else score > rivals_score) else -1.0

    async def node(self, turn: Turn) -> search.Node:
        """The node for a turn in which the searcher is to move."""
        logits, value = await self._model(*self.inputs(turn))
        return node_of(turn, logits, value, self._rules.legal(turn.own))

    async def expand(self, turn: Turn, move: int) -> search.Node:
        """`move` is the searcher's move, or the opponent's sampled reply."""
        if turn.awaits_reply:
            return await self.node(Turn(turn.own, turn.rival.after(move), turn.moves))
        own = self._rules.play(turn.own, move)
        rival = turn.rival
        moves = (*turn.moves, move)
        if (score := self._rules.outcome(own)) is not None:
            if score > self.best.score:
                self.best = Solution(moves, score)
            return search.Node(None, value=self.result(score, await rival.final_score()))
        if self._branches_at(rival):
            waiting = Turn(own, rival, moves, awaits_reply=True)
            return search.Node(waiting, chances=await rival.chances())
        return await self.node(Turn(own, await rival.replied(), moves))

    async def way_through_reply(self, rival: Rival) -> list[int]:
        """The tree's moves for the opponent's real reply.

        There are none unless replies are sampled.
        """
        return [await rival.greedy_reply()] if self._branches_at(rival) else []

    def _branches_at(self, rival: Rival) -> bool:
        return self._samples_replies and rival.score is None


class Duel(Problem):
    async def training_game(
        self, model: asyncrl.ModelHandle, opponent: asyncrl.ModelHandle, rng: np.random.Generator
    ) -> Played:
        rules, settings = self.rules, self._settings
        start = rules.start(rng)
        is_first = rng.random() < 0.5
        against = Against(rules, model, is_first, settings.replies == "sampled")
        targets = Targets(rules, settings)

        async def search_from(turn: Turn, root: Any) -> search.Result:
            simulations, is_full = draw_simulations(settings, rng)
            found = await self._search(against, root, simulations, rng)
            if is_full:
                targets.add(against.inputs(turn), found.policy)
            return found

        own, rival = await self._play_out(against, opponent, start, search_from, rng)
        scores = own.score, await rival.final_score()
        result = against.result(*scores)
        positions = targets.positions(result)
        positions["scores"] = np.full((len(positions["value"]), 2), scores, np.float32)
        return Played(positions, len(own.moves), result)

    async def searched(
        self, model: asyncrl.ModelHandle, start: Any, greedy: Solution, rng: np.random.Generator
    ) -> Solution:
        """Search as the second player, for whom copying the greedy solution loses."""
        against = Against(self.rules, model, is_first=False, samples_replies=False)

        async def search_from(_: Turn, root: Any) -> search.Result:
            return await self._search(against, root, self._settings.eval_simulations)

        await self._play_out(against, model, start, search_from, rng)
        return against.best if against.best.score > greedy.score else greedy

    async def searched_move(
        self, model: asyncrl.ModelHandle, state: Any, simulations: int, rng: np.random.Generator
    ) -> int:
        against = Against(self.rules, model, is_first=False, samples_replies=False)
        rival = await Rival(self.rules, model.method("alone"), state).replied()
        root = await against.node(Turn(state, rival, ()))
        return (await self._search(against, root, simulations)).action

    def _search(
        self, against: Against, root: Any, simulations: int, rng: np.random.Generator | None = None
    ) -> Awaitable[search.Result]:
        considered = self._settings.considered
        return search.gumbel(
            root, against.expand, simulations, rng, considered=considered, scale=_Q_SCALE
        )

    async def _play_out(
        self,
        against: Against,
        opponent: asyncrl.ModelHandle,
        start: Any,
        search_from: Callable[[Turn, Any], Awaitable[search.Result]],
        rng: np.random.Generator,
    ) -> tuple[Solution, Rival]:
        """Play until the searcher has finished. `search_from` searches from a turn's root."""
        game = Playthrough(self.rules, start, rng)
        rival = Rival(self.rules, opponent.method("alone"), start)
        if not against.is_first:
            rival = await rival.replied()
        moves: tuple[int, ...] = ()
        subtree = None
        while game.outcome is None:
            self.rules.legal_moves(game.state)  # It raises if there is none, and says why.
            turn = Turn(game.state, rival, moves)
            found = await search_from(turn, subtree or await against.node(turn))
            moves = (*moves, found.action)
            way = game.make(found.action)
            if self._settings.reuse_tree and game.outcome is None:
                subtree = below(found, way + await against.way_through_reply(rival))
            rival = await rival.replied()
        return Solution(moves, game.outcome), rival
