"""pUCT, as in MuZero (Schrittwieser et al. 2020)."""

import itertools
import math

import numpy as np

from asyncrl.search.tree import Branch, Expand, Node, Result, Tree, argmax

_LEAST_SPAN = 0.01  # of q, so that noise among equal values is not stretched over [0, 1]


async def puct(
    root: Node,
    expand: Expand,
    simulations: int,
    rng: np.random.Generator | None = None,
    *,
    c1: float = 1.25,
    c2: float = 19652.0,
    noise_alpha: float = 0.3,
    noise_share: float = 0.25,
    temperature: float = 1.0,
    discount: float = 1.0,
    in_flight: int = 1,
) -> Result:
    """Follow q + prior · √N / (1 + n) · (c1 + log((N + c2 + 1) / c2)). The policy is the visits.

    q is scaled by the tree's lowest and highest, and a move without visits takes the node's mean.
    With `rng`, the root's prior gets Dirichlet noise, and the action is drawn by
    visits^(1 / `temperature`). Without, it is the most visited. `in_flight` simulations run at
    once, which speeds a lone search up.
    """
    if simulations < 1:
        raise ValueError(f"simulations must be 1 or more, not {simulations!r}")

    def select(branch: Branch) -> int:
        count = 1 + sum(branch.started)  # The node's own evaluation was its first visit.
        reach = math.sqrt(count) * (c1 + math.log((count + c2 + 1) / c2))
        # Moving every q by the lowest changes no choice, so only the span is needed.
        reach *= max(tree.highest - tree.lowest, _LEAST_SPAN)
        returns = sum([q * n for q, n in zip(branch.q, branch.visits, strict=True)])
        mean = (branch.value + returns) / (1 + branch.total)
        moves = zip(branch.q, branch.visits, branch.priors, branch.started, strict=True)
        return argmax([(q if seen else mean) + p * reach / (1 + n) for q, seen, p, n in moves])

    tree = Tree(root, expand, select, discount, in_flight)
    top = tree.root
    if rng is not None and noise_share:
        noise = rng.dirichlet([noise_alpha] * len(top.priors))
        top.priors = ((1 - noise_share) * np.array(top.priors) + noise_share * noise).tolist()
    await tree.grow(itertools.repeat(None, simulations))
    if rng is None or not temperature:
        move = max(range(len(top.q)), key=lambda move: (top.visits[move], top.q[move]))
    else:
        chances = (np.array(top.visits) / max(top.visits)) ** (1 / temperature)
        move = int(rng.choice(len(chances), p=chances / chances.sum()))
    return tree.result(move, [visits / simulations for visits in top.visits])
