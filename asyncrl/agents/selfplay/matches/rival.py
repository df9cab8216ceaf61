"""The opponent's side of a duel."""

import copy
from typing import Any

import numpy as np

import asyncrl
from asyncrl.agents.selfplay.games.contract import LONGEST_GAME, Policy, Rules


class Rival:
    """One state of the opponent in a duel.

    The searcher's moves cannot change the opponent's state. So each reply is computed once, when a
    search first needs it, and serves every branch of every search in the game.
    """

    def __init__(
        self,
        rules: Rules,
        policy: asyncrl.ModelHandle,
        state: Any,
        earlier: "Rival | None" = None,
    ) -> None:
        self._rules = rules
        self._policy = policy
        self._state = state
        self._moves: int = earlier._moves + 1 if earlier else 0
        self._chances: Policy | None = None
        self._after: dict[int, Rival] = {}
        self.score = rules.outcome(state)
        """The opponent's final score, or None until it has finished."""
        self.observation: Any
        """The opponent's observation. Once it has finished, the one before its last move."""
        if self.score is not None:
            self.observation = earlier.observation if earlier else None
        else:  # A copy, since a game may give the same buffer for each observation.
            self.observation = copy.deepcopy(rules.game.observe(state))
        if self._moves > LONGEST_GAME:
            raise rules.endless(state)

    async def chances(self) -> Policy:
        """The probability of each of the opponent's replies, by its policy."""
        if self._chances is None:
            logits, _ = await self._policy(self.observation)
            legal = self._rules.legal_moves(self._state)
            weights = np.zeros(len(logits), np.float32)
            weights[legal] = np.exp(logits[legal] - logits[legal].max())
            self._chances = weights / weights.sum()
        return self._chances

    async def greedy_reply(self) -> int:
        return int((await self.chances()).argmax())

    def after(self, move: int) -> "Rival":
        if move not in self._after:
            state = self._rules.play(self._state, move)
            self._after[move] = Rival(self._rules, self._policy, state, self)
        return self._after[move]

    async def replied(self) -> "Rival":
        """The opponent after its greedy reply. If it has finished, it stays as it is."""
        return self if self.score is not None else self.after(await self.greedy_reply())

    async def final_score(self) -> float:
        """The opponent's final score, if it plays on greedily."""
        rival = self
        while rival.score is None:
            rival = await rival.replied()
        return rival.score
