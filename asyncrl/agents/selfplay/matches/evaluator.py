"""A model's view of a game, as a search takes it."""

from collections.abc import Awaitable
from copy import copy
from typing import Any

import numpy as np

import asyncrl
from asyncrl import search
from asyncrl.agents.selfplay.games.contract import Rules


class Evaluator:
    def __init__(self, rules: Rules, model: asyncrl.ModelHandle, softening: float = 1.0) -> None:
        """The logits are divided by `softening`."""
        self._rules = rules
        self._model = model
        self._softening = softening

    async def node(self, state: Any) -> search.Node:
        rules = self._rules
        if (outcome := rules.outcome(state)) is not None:
            return search.Node(state, value=outcome, player=0)
        if (chances := rules.chances(state)) is not None:
            return search.Node(state, chances=copy(chances))
        logits, value = await self._model(*rules.inputs(state))
        if self._softening != 1:
            logits = logits / self._softening
        return node_of(state, logits, value, rules.legal(state), rules.player(state))

    def expand(self, state: Any, move: int) -> Awaitable[search.Node]:
        return self.node(self._rules.play(state, move))


def node_of(state: Any, logits: Any, value: Any, legal: Any, player: int = 0) -> search.Node:
    """It has a copy of the mask, since a game may give the same buffer each time."""
    legal = legal.copy() if type(legal) in (list, np.ndarray) else copy(legal)
    return search.Node(state, logits, value[0] if value.ndim else value, 0.0, legal, player)


async def greedy_move(rules: Rules, model: asyncrl.ModelHandle, state: Any) -> int:
    logits, _ = await model(*rules.inputs(state))
    return max(rules.legal_moves(state), key=logits.__getitem__)
