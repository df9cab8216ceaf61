"""Both searches for many roots at once, as plain functions for use inside a bound model."""

import numpy as np

from asyncrl.nests.nest import Array
from asyncrl.search.branch import LEAST_WEIGHT
from asyncrl.search.forest import ExpandMany, Forest
from asyncrl.search.nodes import (
    LEAST_SPAN,
    LEAST_TREE_SPAN,
    VISITS_OFFSET,
    Node,
    Result,
    Scaling,
    by_visits,
    check_gumbel,
    check_puct,
    halving_rounds,
    reach_at,
    softmax,
    with_noise,
)


def puct_many(
    roots: Node,
    expand: ExpandMany,
    simulations: int,
    rng: np.random.Generator | None = None,
    *,
    c1: float = 1.25,
    c2: float = 19652.0,
    noise_alpha: float = 0.3,
    noise_share: float = 0.25,
    temperature: float = 1.0,
    scaling: Scaling = "tree",
    discount: float = 1.0,
) -> Result:
    """`puct` for each row of `roots`. `expand(states, actions)` takes and gives all the rows."""
    check_puct(simulations, scaling)
    forest = Forest(roots, expand, simulations, discount)
    playing = forest.playing

    def select(places: Array) -> Array:
        visits, logits = forest.visits[places], forest.logits[places]
        untried_q = forest.mean_values(places)[:, None]
        q = np.where(visits, forest.q[places], untried_q)
        if scaling == "siblings":
            highest = np.maximum(q.max(1, keepdims=True), untried_q)
            untried_q = np.minimum(q.min(1, keepdims=True), untried_q)
            span = np.maximum(highest - untried_q, LEAST_SPAN)
        else:
            span = np.maximum(forest.spans(places), LEAST_TREE_SPAN)[:, None]
        weights = _weights_of(logits)
        reach = reach_at(1 + forest.totals[places, None], c1, c2)
        reach = reach * (span / weights.sum(1, keepdims=True))
        scores = np.where(visits, q, untried_q) + weights * reach / (1 + visits)
        return _best_legal(scores, logits)

    if rng is not None and noise_share:
        for root in playing:
            forest.logits[root] = with_noise(forest.logits[root], rng, noise_alpha, noise_share)
    for _ in range(simulations):
        forest.simulate(select(playing), select)
    visits, q = forest.visits[playing], forest.q[playing]
    actions = [by_visits(*row, rng, temperature) for row in zip(visits, q, strict=True)]
    return forest.result(np.array(actions), visits / simulations)


def gumbel_many(
    roots: Node,
    expand: ExpandMany,
    simulations: int,
    rng: np.random.Generator | None = None,
    *,
    considered: int = 16,
    scale: float = 0.1,
    rescale: bool = True,
    discount: float = 1.0,
) -> Result:
    """`gumbel` for each row of `roots`. `expand(states, actions)` takes and gives all the rows."""
    check_gumbel(simulations, considered)
    forest = Forest(roots, expand, simulations, discount)
    playing = forest.playing

    def sigma(places: Array) -> Array:
        """σ of the completed q, less that of the highest q."""
        visits = forest.visits[places]
        q = forest.q[places]
        total = forest.totals[places]
        weights = _weights_of(forest.logits[places]) * (visits > 0)
        mean = (weights * q).sum(1) / np.where(total, weights.sum(1), 1)
        mixed = (forest.values[places] + total * mean) / (1 + total)
        q = np.where(visits, q, mixed[:, None])
        highest = q.max(1, keepdims=True)
        factor = (VISITS_OFFSET + visits.max(1, keepdims=True)) * scale
        if rescale:
            factor = factor / np.maximum(highest - q.min(1, keepdims=True), LEAST_SPAN)
        return factor * (q - highest)

    def select(places: Array) -> Array:
        logits = forest.logits[places]
        shares = forest.visits[places] / (1 + forest.totals[places, None])
        return _best_legal(softmax(logits + sigma(places)) - shares, logits)

    def best_with(visits: Array) -> Array:
        """For each root, the best move among those that have exactly this many visits."""
        has_them = forest.visits[playing] == visits[:, None]
        return np.where(has_them, noisy + sigma(playing), -np.inf).argmax(1)

    logits = forest.logits[playing]
    noisy = logits if rng is None else logits + rng.gumbel(size=logits.shape)
    counts = np.minimum((logits > -np.inf).sum(1), considered).tolist()
    schedules = {count: _round_numbers(count, simulations) for count in set(counts)}
    for rounds in np.array([schedules[count] for count in counts], np.int64).T:
        forest.simulate(best_with(rounds), select)
    actions = best_with(forest.visits[playing].max(1))
    return forest.result(actions, softmax(logits + sigma(playing)))


def _round_numbers(considered: int, simulations: int) -> Array:
    """Each simulation's round, which is the number of earlier visits of the move that it takes."""
    rounds = np.array(halving_rounds(considered, simulations), np.int64)
    return np.repeat(np.arange(len(rounds)), rounds)


def _weights_of(logits: Array) -> Array:
    return np.exp(logits - logits.max(1, keepdims=True)) + LEAST_WEIGHT


def _best_legal(scores: Array, logits: Array) -> Array:
    return np.where(logits > -np.inf, scores, -np.inf).argmax(1)
