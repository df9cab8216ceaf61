"""What a search is given and gives back, and the rules that all of its forms share."""

import functools
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from asyncrl.nests.nest import Array

VISITS_OFFSET = 50
LEAST_SPAN = 1e-8
"""The least span by which a node's q are divided, when they are stretched over [0, 1]."""
LEAST_TREE_SPAN = 0.01
"""The same for all the q of a tree. It keeps noise among equal values from being stretched."""

Scaling: TypeAlias = Literal["tree", "siblings"]


class Node(NamedTuple):
    """A state, and what the model makes of it."""

    state: Any
    """Whatever `expand` needs: a real state, or a learned model's hidden one."""
    logits: Any = None
    """(actions,). None where the game is over, or where chance moves."""
    value: Any = 0.0
    """The state's value for `player`."""
    reward: Any = 0.0
    """The reward of the move that led here, for the player who made it."""
    legal: Any = None
    """(actions,) of bool. None allows every action."""
    player: Any = 0
    """Who moves here. Two players' values are each other's negatives."""
    chances: Any = None
    """Where chance moves: the probability of each outcome."""


Expand: TypeAlias = Callable[[Any, int], Awaitable[Node]]
"""`expand(state, action)` gives the next node, and leaves `state` as it is."""


@dataclass(frozen=True)
class Result:
    """What a search has found. After a search of many roots, each field has a leading row axis."""

    action: Any
    policy: Array
    """(actions,): the target for the policy head."""
    value: Any
    """The mean of the root's own value and each simulation's return."""
    visits: Array
    """(actions,)"""
    q: Array
    """(actions,): each action's mean return, NaN where it was not tried."""

    def subtree(self, action: int) -> Any:
        """A root for the next search, which keeps what this one found below `action`."""
        root = vars(self).get("_root")
        if root is None:
            raise ValueError("only the result of a single search has subtrees, in its own process")
        return root.subtree(action)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle it without the tree, whose states may not be picklable."""
        return {name: value for name, value in vars(self).items() if name != "_root"}


def third_player(*players: Any) -> ValueError:
    return ValueError(
        f"the nodes name the players {', '.join(map(str, players))}, and the search is for one or "
        "two, whose values are each other's negatives"
    )


def check_gumbel(simulations: int, considered: int) -> None:
    if simulations < 0 or considered < 1:
        raise ValueError(f"cannot consider {considered} actions in {simulations} simulations")


def check_puct(simulations: int, scaling: str) -> None:
    if scaling not in get_args(Scaling):
        raise ValueError(f'scaling must be "tree" or "siblings", not {scaling!r}')
    if simulations < 1:
        raise ValueError(f"simulations must be 1 or more, not {simulations!r}")


@functools.lru_cache(maxsize=1024)
def halving_rounds(considered: int, simulations: int) -> tuple[int, ...]:
    """How many moves each round visits once. They are the best of the round before."""
    phases = max(1, math.ceil(math.log2(considered)))
    rounds: list[int] = []
    left = simulations
    while left:
        for _ in range(max(1, simulations // (phases * considered))):
            if left:
                rounds.append(min(considered, left))
                left -= rounds[-1]
        considered = max(min(2, considered), considered // 2)
    return tuple(rounds)


def reach_at(visits: Array, c1: float, c2: float) -> Array:
    """pUCT's factor for the priors, at nodes with this many visits."""
    return np.sqrt(visits) * (c1 + np.log((visits + c2 + 1) / c2))


def softmax(logits: Array) -> Array:
    """Along the last axis."""
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def with_noise(logits: Array, rng: np.random.Generator, alpha: float, share: float) -> Array:
    """One root's logits, with Dirichlet noise in the priors of its legal moves."""
    legal = logits > -np.inf
    noise = rng.dirichlet([alpha] * int(legal.sum()))
    noisy = logits.copy()
    noisy[legal] = np.log((1 - share) * softmax(logits[legal]) + share * noise + 1e-300)
    return noisy


def by_visits(visits: Array, q: Array, rng: np.random.Generator | None, temperature: float) -> int:
    """pUCT's action for one root. A tie in visits goes to the highest q."""
    if rng is None or not temperature:
        return int(np.where(visits == visits.max(), q, -np.inf).argmax())
    chances = (visits / visits.max()) ** (1 / temperature)
    return int(rng.choice(len(chances), p=chances / chances.sum()))
