"""How a key solves a problem of one player outside training: in the arena, and in evaluation."""

import abc
import asyncio
import functools
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import asyncrl
from asyncrl.agents.selfplay.games.contract import Playthrough
from asyncrl.agents.selfplay.games.jobshop import JobShop
from asyncrl.agents.selfplay.games.tours import Tours
from asyncrl.agents.selfplay.matches.match import Match, greedy_move


class Solution(NamedTuple):
    moves: Sequence[int]
    score: float


class Problem(Match):
    async def arena_game(
        self, model: asyncrl.ModelHandle, opponent: asyncrl.ModelHandle, seed: int
    ) -> float:
        rng = np.random.default_rng(seed)
        return (await self.greedy(model, self.rules.start(rng), rng)).score

    async def evaluation_game(
        self, model: asyncrl.ModelHandle, rng: np.random.Generator, number: int
    ) -> dict[str, float]:
        start = self.rules.start(rng)
        greedy = await self.greedy(model, start, rng)
        if not self._settings.eval_search:
            return self.figures_of(start, greedy)
        return self.figures_of(start, greedy, await self.searched(model, start, greedy, rng))

    async def choose(self, model: asyncrl.ModelHandle, state: Any) -> int:
        return await greedy_move(self.rules, model.method("alone"), state)

    async def greedy(
        self, model: asyncrl.ModelHandle, start: Any, rng: np.random.Generator
    ) -> Solution:
        return await self._play_by(start, functools.partial(self.choose, model), rng)

    @abc.abstractmethod
    async def searched(
        self, model: asyncrl.ModelHandle, start: Any, greedy: Solution, rng: np.random.Generator
    ) -> Solution:
        """Try to beat the greedy solution, with `eval_simulations` for each move and no noise."""

    async def move(self, model: asyncrl.ModelHandle, state: Any, simulations: int) -> int:
        if not simulations:
            return await self.choose(model, state)
        return await self.checked_move(model, state, simulations, np.random.default_rng(0))

    async def checked_move(
        self, model: asyncrl.ModelHandle, state: Any, simulations: int, rng: np.random.Generator
    ) -> int:
        """A poor value head could lead the search astray.

        So a move other than the greedy one is made only if the greedy policy scores as well after
        it, in games that are played on to the end.
        """
        found = await self.searched_move(model, state, simulations, rng)
        usual = await self.choose(model, state)
        if found == usual:
            return usual
        seeds = rng.integers(1 << 62, size=simulations if self.rules.has_chance else 1).tolist()
        new, old = [await self._mean_after(model, state, move, seeds) for move in (found, usual)]
        return found if new >= old else usual

    @abc.abstractmethod
    async def searched_move(
        self, model: asyncrl.ModelHandle, state: Any, simulations: int, rng: np.random.Generator
    ) -> int:
        """The move that one search finds."""

    async def _mean_after(
        self, model: asyncrl.ModelHandle, state: Any, move: int, seeds: list[int]
    ) -> float:
        """The greedy policy's mean score after the move, with the luck of these seeds."""
        games = [
            self.greedy(model, self.rules.step(state, move, rng)[0], rng)
            for rng in map(np.random.default_rng, seeds)
        ]
        return math.fsum(game.score for game in await asyncio.gather(*games)) / len(games)

    async def _play_by(
        self, start: Any, choose: Callable[[Any], Awaitable[int]], rng: np.random.Generator
    ) -> Solution:
        game = Playthrough(self.rules, start, rng)
        moves = []
        while game.outcome is None:
            moves.append(await choose(game.state))
            game.make(moves[-1])
        return Solution(moves, game.outcome)

    def figures_of(
        self, start: Any, greedy: Solution, searched: Solution | None = None
    ) -> dict[str, float]:
        figures, game = {"return": greedy.score}, self.rules.game
        if not isinstance(game, Tours | JobShop):
            return figures | ({"searched_return": searched.score} if searched else {})
        figures[f"mean_{game.cost}"] = -greedy.score
        if searched:
            figures[f"searched_{game.cost}"] = -searched.score
        return figures | game.baselines(start)
