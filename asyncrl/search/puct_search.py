"""pUCT, as in MuZero (Schrittwieser et al. 2020)."""

import functools
import itertools

import numpy as np

from asyncrl.search.branch import NEVER, Branch
from asyncrl.search.nodes import (
    LEAST_SPAN,
    LEAST_TREE_SPAN,
    Expand,
    Result,
    Scaling,
    by_visits,
    check_puct,
    reach_at,
    with_noise,
)
from asyncrl.search.tree import Root, Tree, Unexplored, reached

_LISTED_VISITS = 4096


async def puct(
    root: Root,
    expand: Expand,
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
    in_flight: int = 1,
) -> Result:
    """Follow q + prior · √N / (1 + n) · (c1 + log((N + c2 + 1) / c2)). The policy is the visits.

    q is scaled by the tree's lowest and highest, and a move without visits takes the node's mean.
    With `scaling="siblings"`, as in mctx, those are the node's own, and such a move is the lowest.
    With `rng`, the root's prior gets Dirichlet noise, and the action is drawn by
    visits^(1 / `temperature`). Without, it is the most visited. `in_flight` simulations run at
    once, which speeds a lone search up.
    """
    check_puct(simulations, scaling)
    by_siblings = scaling == "siblings"
    reaches = _reaches(c1, c2)

    def select(branch: Branch) -> Branch:
        untried_q = (branch.value + branch.returns) / (1 + branch.total)
        if by_siblings:
            known = [untried_q, *(child.q for child in branch.children)]
            untried_q = min(known)
            span = max(max(known) - untried_q, LEAST_SPAN)
        elif (span := tree.highest - tree.lowest) < LEAST_TREE_SPAN:
            span = LEAST_TREE_SPAN
        try:
            reach = reaches[branch.passed]
        except IndexError:
            reach = reach_at(np.array(1 + branch.passed), c1, c2).item()
        reach *= span / branch.mass  # This gives the same choice as dividing each q by the span.
        best_score = NEVER
        for child in branch.children:
            score = child.q + child.weight * reach / (1 + child.started)
            if score > best_score:
                best = child
                best_score = score
        if untried_q + branch.next_weight * reach > best_score and branch.next_weight:
            return branch.try_next_move()
        return best

    if isinstance(root, Unexplored):
        root = await reached(root, expand)
    tree = Tree(root, expand, rng, discount, in_flight)
    if rng is not None and noise_share:
        tree.root.rank(with_noise(tree.logits, rng, noise_alpha, noise_share))
    await tree.grow(itertools.repeat(None, simulations), select)
    visits, q = tree.statistics()
    return tree.result(by_visits(visits, q, rng, temperature), visits / tree.root.total, visits, q)


@functools.lru_cache(maxsize=16)
def _reaches(c1: float, c2: float) -> list[float]:
    """A table of `reach_at`, by the visits of a node's moves. The node's own visit is added."""
    return reach_at(np.arange(1, 1 + _LISTED_VISITS), c1, c2).tolist()
