"""What all ways to play a game share: the `Match`, training targets, and a search's evaluator."""

import abc
from collections.abc import Awaitable
from copy import copy
from typing import Any, NamedTuple

import numpy as np

import asyncrl
from asyncrl import search
from asyncrl.agents.selfplay.games.contract import Inputs, Policy, Rules
from asyncrl.agents.selfplay.settings import Settings

Positions = dict[str, Any]
"""Rows for the replay: "inputs" for the network, and the targets "policy" and "value".

A duel adds "scores", with both sides' final scores.
"""


class Played(NamedTuple):
    positions: Positions
    """The positions to train on. There may be none."""
    moves: int
    """How many moves were searched."""
    result: float


class Match(abc.ABC):
    def __init__(self, rules: Rules, settings: Settings) -> None:
        self.rules = rules
        self._settings = settings

    @abc.abstractmethod
    async def training_game(
        self, model: asyncrl.ModelHandle, opponent: asyncrl.ModelHandle, rng: np.random.Generator
    ) -> Played:
        """`model` searches, against the greedy `opponent` or itself."""

    @abc.abstractmethod
    async def arena_game(
        self, model: asyncrl.ModelHandle, opponent: asyncrl.ModelHandle, seed: int
    ) -> float:
        """The score of `model` when both play greedily."""

    @abc.abstractmethod
    async def evaluation_game(
        self, model: asyncrl.ModelHandle, rng: np.random.Generator, number: int
    ) -> dict[str, float]: ...

    @abc.abstractmethod
    async def choose(self, model: asyncrl.ModelHandle, state: Any) -> int:
        """The move that an evaluation would make. With one player, it is the greedy move."""

    @abc.abstractmethod
    async def move(self, model: asyncrl.ModelHandle, state: Any, simulations: int) -> int:
        """The best move after a search without noise, or with 0 simulations the greedy move."""


def positions(inputs: tuple[Any, ...], policy: Any, values: Any) -> Positions:
    return {"inputs": inputs, "policy": np.float32(policy), "value": np.float32(values)}


def draw_simulations(settings: Settings, rng: np.random.Generator) -> tuple[int, bool]:
    """The simulations for one move, and whether that is a full search, which is trained on."""
    is_full = settings.full_searches == 1 or rng.random() < settings.full_searches
    return settings.simulations if is_full else settings.cheap_simulations, is_full


def below(tree: Any, way: list[int]) -> Any:
    """The subtree that these moves lead to, from a search's result or a subtree.

    None gives None.
    """
    for move in way if tree else ():
        tree = tree.subtree(move)
    return tree


class _Row(NamedTuple):
    inputs: Any
    """A copy, since a game may reuse its buffer. It is packed as bytes for a user's network."""
    policy: Policy
    player: int
    turn: int


class Targets:
    """The positions of one game, each with its symmetries."""

    def __init__(self, rules: Rules, settings: Settings) -> None:
        self._rules = rules
        self._are_packed = bool(settings.network)
        self._rows: list[_Row] = []
        self._turns = 0

    def add(self, inputs: Inputs, policy: Policy, player: int = 0) -> None:
        for image, turned in self._rules.equivalents(inputs, policy):
            kept = asyncrl.to_bytes(image) if self._are_packed else list(map(np.array, image))
            self._rows.append(_Row(kept, np.array(turned), player, self._turns))
        self._turns += 1

    def positions(self, values: float | list[float]) -> Positions:
        """The rows for the replay. `values` are player 0's: one for each `add`, or one for all."""
        inputs = [row.inputs for row in self._rows]
        if self._are_packed:
            columns: tuple[Any, ...] = (np.array(inputs, object),)
        else:
            columns = tuple(map(np.array, zip(*inputs, strict=True)))
        by_turn = np.broadcast_to(values, self._turns).tolist()
        own = [-by_turn[row.turn] if row.player else by_turn[row.turn] for row in self._rows]
        return positions(columns, [row.policy for row in self._rows], own)


class Evaluator:
    def __init__(self, rules: Rules, model: asyncrl.ModelHandle, softening: float = 1.0) -> None:
        """Makes search nodes from a model's answers. The logits are divided by `softening`."""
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
    """A search node. It copies the mask, since a game may reuse its buffer."""
    legal = legal.copy() if type(legal) in (list, np.ndarray) else copy(legal)
    return search.Node(state, logits, value[0] if value.ndim else value, 0.0, legal, player)


async def greedy_move(rules: Rules, model: asyncrl.ModelHandle, state: Any) -> int:
    logits, _ = await model(*rules.inputs(state))
    return max(rules.legal_moves(state), key=logits.__getitem__)
