"""The tours' duel with the opponent reduced to one length to beat: Play-to-Plan's baseline.

A call lists only the cities that are left, so the keys batch calls of different sizes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

import asyncrl
from asyncrl import search
from asyncrl.agents.selfplay.games.tours import Floats, Tour
from asyncrl.agents.selfplay.matches.match import Played, positions
from asyncrl.agents.selfplay.matches.problem import Problem, Solution
from asyncrl.agents.spaces.observations import pad

_TIE = 1e-6


def inputs_of(tour: Tour, to_beat: float = 0.0) -> tuple[Floats, float]:
    """The tour's points, and the length that its remainder may have."""
    return tour.points(), to_beat - tour.length


def collate(calls: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    points, allowances = zip(*calls, strict=True)
    return pad(points), np.array([len(p) for p in points]), np.array(allowances, np.float32)


def split(output: Any, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    logits, values = (part.float().numpy() for part in output)
    rows = zip(logits, values.tolist(), calls, strict=True)
    return [(row[: len(points) - 2], value) for row, value, (points, _) in rows]


class LengthToBeat(Problem):
    async def training_game(
        self, model: asyncrl.ModelHandle, opponent: asyncrl.ModelHandle, rng: np.random.Generator
    ) -> Played:
        tour = self.rules.start(rng)
        to_beat = -(await self.greedy(opponent, tour, rng)).score
        inputs, policies = [], []
        while tour.left:
            found = await self._search(model, tour, to_beat, self._settings.simulations, rng)
            inputs.append(inputs_of(tour, to_beat))
            policies.append(found.policy)
            tour = tour.visit(found.action)
        result = _result(tour, to_beat)
        moves = len(inputs)
        return Played(positions(collate(inputs), pad(policies), [result] * moves), moves, result)

    async def choose(self, model: asyncrl.ModelHandle, state: Tour) -> int:
        logits, _ = await model(*inputs_of(state))
        return int(logits.argmax())

    async def searched(
        self, model: asyncrl.ModelHandle, start: Tour, greedy: Solution, rng: np.random.Generator
    ) -> Solution:
        tour, moves = start, []
        while tour.left:
            found = await self._search(model, tour, -greedy.score, self._settings.eval_simulations)
            moves.append(found.action)
            tour = tour.visit(found.action)
        return Solution(moves, -tour.length) if -tour.length > greedy.score else greedy

    async def searched_move(
        self, model: asyncrl.ModelHandle, state: Tour, simulations: int, rng: np.random.Generator
    ) -> int:
        to_beat = -(await self.greedy(model, state, rng)).score
        return (await self._search(model, state, to_beat, simulations)).action

    async def _search(
        self,
        model: asyncrl.ModelHandle,
        root: Tour,
        to_beat: float,
        simulations: int,
        rng: np.random.Generator | None = None,
    ) -> search.Result:
        async def node(tour: Tour) -> search.Node:
            if not tour.left:
                return search.Node(tour, reward=_result(tour, to_beat))
            return search.Node(tour, *await model(*inputs_of(tour, to_beat)))

        return await search.gumbel(
            await node(root),
            lambda tour, move: node(tour.visit(move)),
            min(simulations, len(root.left) ** 2),
            rng,
            considered=self._settings.considered,
        )


def _result(tour: Tour, to_beat: float) -> float:
    lead = to_beat - tour.length
    return float(lead > _TIE) - float(lead < -_TIE)
