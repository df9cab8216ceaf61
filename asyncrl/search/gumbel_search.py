"""Gumbel search with sequential halving (Danihelka et al. 2022)."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from asyncrl.nests.nest import Array
from asyncrl.search.branch import Branch, sum_of
from asyncrl.search.nodes import (
    LEAST_SPAN,
    VISITS_OFFSET,
    Expand,
    Result,
    check_gumbel,
    halving_rounds,
)
from asyncrl.search.tree import Root, Tree, Unexplored, reached


async def gumbel(
    root: Root,
    expand: Expand,
    simulations: int,
    rng: np.random.Generator | None = None,
    *,
    considered: int = 16,
    scale: float = 0.1,
    rescale: bool = True,
    discount: float = 1.0,
    in_flight: int = 1,
) -> Result:
    """Draw `considered` root actions without replacement, and halve them until one is left.

    They are ranked by noise + logit + σ(q), where σ(q) = (50 + most visits) · `scale` · q. With
    `rescale`, each node's q are first stretched over [0, 1]. Without `rng` there is no noise, as
    for evaluation. `in_flight` simulations run at once, which speeds a lone search up.
    """
    check_gumbel(simulations, considered)
    if isinstance(root, Unexplored):
        root = await reached(root, expand)
    rule = _Rule(scale, rescale)
    tree = Tree(root, expand, rng, discount, in_flight)
    logits = tree.logits
    noisy = logits if rng is None else logits + rng.gumbel(size=len(logits))
    halving = _Halving(tree.root, rule, noisy, considered)
    rounds = halving_rounds(halving.considered, simulations)
    if in_flight == 1:
        await tree.simulate(halving.moves_of(rounds), rule.select)
    else:
        for count in rounds:
            await tree.grow(halving.moves_of([count]), rule.select)
    factor, mixed, highest, _ = rule.completion(tree.root)
    for child in tree.root.children:
        if child.visits:
            logits[child.action] = logits.item(child.action) + factor * (child.q - mixed)
    weights = np.exp(logits - logits.item(logits.argmax()))
    policy = weights / sum_of(weights)
    return tree.result(halving.winner(factor, highest), policy, *tree.statistics())


class _Rule:
    """Computes the improved policy, softmax(logit + σ(completed q)), from a branch's children."""

    def __init__(self, scale: float, rescale: bool) -> None:
        self._scale = scale
        self._rescale = rescale

    def completion(self, branch: Branch) -> tuple[float, float, float, float]:
        """σ's factor, the q of unvisited moves, the highest q, and the visited moves' weight.

        The q of unvisited moves is a mix of the node's value and the visited moves' mean q,
        weighted by their priors.
        """
        weighted = mass = 0.0
        lowest, highest = math.inf, -math.inf
        most = visited = 0
        for child in branch.children:
            if child.visits:
                q = child.q
                weighted += child.weight * q
                mass += child.weight
                visited += 1
                if q < lowest:
                    lowest = q
                if q > highest:
                    highest = q
                if child.visits > most:
                    most = child.visits
        total = branch.total
        mixed = (branch.value + total * (weighted / mass)) / (1 + total) if total else branch.value
        if visited < len(branch.untried):  # An illegal move counts here too, as in mctx.
            if mixed < lowest:
                lowest = mixed
            if mixed > highest:
                highest = mixed
        factor = (VISITS_OFFSET + most) * self._scale
        if self._rescale:
            factor /= highest - lowest if highest - lowest > LEAST_SPAN else LEAST_SPAN
        return factor, mixed, highest, mass

    def select(self, branch: Branch) -> Branch:
        """The move whose share of the visits is furthest below its probability."""
        factor, mixed, highest, visited_mass = self.completion(branch)
        children, next_weight = branch.children, branch.next_weight
        gain_of_rest = math.exp(factor * (mixed - highest)) if mixed < highest else 1.0
        total = gain_of_rest * (branch.mass - visited_mass) if next_weight else 0.0
        for child in children:
            if child.visits:
                child.improved = child.weight * math.exp(factor * (child.q - highest))
                total += child.improved
            else:  # Its first visit is in flight.
                child.improved = child.weight * gain_of_rest
                total += 0.0 if next_weight else child.improved
        # Each score is the total times the formula's, which changes no choice.
        cost = total / (1 + branch.passed)
        best_score = -math.inf
        for child in children:
            if (score := child.improved - child.started * cost) > best_score:
                best, best_score = child, score
        if next_weight and next_weight * gain_of_rest > best_score:
            return branch.try_next_move()
        return best


class _Halving:
    """The root's moves that are still in the running."""

    def __init__(self, root: Branch, rule: _Rule, noisy: Array, considered: int) -> None:
        """`noisy` has the logits with their noise."""
        self._root = root
        self._rule = rule
        self._noisy = scores = noisy.tolist()
        best_first = (-noisy).argsort(kind="stable")[:considered].tolist()
        self._actions = [action for action in best_first if scores[action] > -math.inf]
        self._running: list[Branch] = []
        self.considered = len(self._actions)

    def moves_of(self, rounds: Iterable[int]) -> Iterator[Branch]:
        """Yield the moves to visit. `rounds` has the number of moves in each round.

        When moves drop out, each survivor is chosen just before its visit.
        """
        root = self._root
        for count in rounds:
            if not self._running:
                kept = {child.action: child for child in root.children}
                actions = self._actions[:count]
                self._running = [kept.get(one) or root.try_move(one) for one in actions]
            if count == len(self._running):
                yield from self._running
                continue
            waiting, self._running = self._running, []
            for _ in range(count):
                factor, _, highest, _ = self._rule.completion(root)
                best = self._best_of(waiting, factor, highest)
                waiting.remove(best)
                self._running.append(best)
                yield best

    def winner(self, factor: float, highest: float) -> int:
        if not self._running:
            return self._actions[0]
        return self._best_of(self._running, factor, highest).action

    def _best_of(self, moves: list[Branch], factor: float, highest: float) -> Branch:
        """The best move, or on a tie the lowest action. The numbers are from `completion`."""
        noisy = self._noisy
        best, best_score = moves[0], -math.inf
        for move in moves:
            score = noisy[move.action] + factor * (move.q - highest)
            if score > best_score or (score == best_score and move.action < best.action):
                best, best_score = move, score
        return best
