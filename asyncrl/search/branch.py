"""A node in a single search's tree, together with the move that leads to it.

A branch has a child only for each move that has been tried. All untried moves share one q, so a
search needs only the likeliest of them and the sum of their priors. A simulation's cost therefore
follows the number of children. Only *opening* a branch, at its second visit, looks at every move.
"""

import asyncio
import functools
import math
from typing import Any

import numpy as np

from asyncrl.nests.nest import Array
from asyncrl.search.nodes import Node

NEVER = -math.inf
"""The logit of a move that is illegal."""
LEAST_WEIGHT = 1e-300
_FEW_MOVES = 20
_LARGEST_LOGIT = 100.0  # up to which exp needs no shift first

# On short arrays, NumPy takes half the time with these as with a scalar, or with `sum`.
_NEVER_AS_ARRAY = np.array(NEVER)
_ones = functools.lru_cache(maxsize=1024)(np.ones)


class Branch:
    __slots__ = (
        *("action", "weight", "q", "visits", "started", "arrival", "improved"),
        *("node", "state", "chances", "value", "reward", "sign", "factor"),
        *("children", "passed", "total", "returns"),
        *("untried", "top", "mass", "next_action", "next_weight", "has_looked_ahead"),
    )

    improved: float
    """The move's weight in Gumbel search's improved policy, as of the parent's last choice."""

    # Once it is expanded:
    state: Any
    chances: Any
    value: float
    reward: float
    sign: float
    """1 if its player is that of the tree's first root, and -1 if not."""
    factor: float
    """The discount and the sign that turn a return from here into the parent's."""

    # Once it is open, which most never are:
    passed: int
    """The sum of the children's `started`."""
    total: int
    """The sum of the children's `visits`."""
    returns: float
    """The sum of those visits' returns."""
    untried: Any
    """An array or a list of the logits, with `NEVER` where a move is illegal or has a child."""
    top: float
    """The highest logit. A move's *weight* is exp(logit - top)."""
    mass: float
    """The sum of all the weights. With an array, it is 0 until `look_ahead`."""
    next_action: int
    next_weight: float
    """`next_action` is the likeliest untried move, and this its weight, or 0 if there is none."""
    has_looked_ahead: bool
    """Whether it has a child, and `mass`, `next_action` and `next_weight` are up to date."""

    def __init__(self, action: int, weight: float) -> None:
        self.action = action
        self.weight = weight
        self.q = 0.0
        """The move's mean return, for the parent's player. Before any visit, the parent's value."""
        self.visits = 0
        self.started = 0
        """The visits, including those in flight, so that overlapping simulations spread out."""
        self.arrival: asyncio.Event | None = None
        self.node: Any = None
        self.children: Any = None

    def open(self) -> bool:
        """Prepare the branch for choosing moves. Returns False if it has none."""
        if self.chances is not None:
            self._begin()
            return True
        if (logits := self.node.logits) is None:
            return False
        if type(logits) is np.ndarray and logits.ndim == 1 and 0 < len(logits) <= _FEW_MOVES:
            return self._open_few(logits.tolist(), self.node.legal) or self.rank(
                logits_of(self.node)
            )
        return self.rank(logits_of(self.node))

    def _open_few(self, logits: list[float], legal: Any) -> bool:
        """Open with plain lists, which is quicker for few moves.

        False leaves the node to `rank`.
        """
        if legal is not None:
            if len(legal) != len(logits):
                return False
            flags = legal.tolist() if type(legal) is np.ndarray else legal
            if not all(flags):
                for action, is_legal in enumerate(flags):
                    if not is_legal:
                        logits[action] = NEVER
        self.top = top = max(logits)
        if not -_LARGEST_LOGIT < top < _LARGEST_LOGIT:
            return False
        self.mass = sum(map(math.exp, logits)) * math.exp(-top)
        if math.isnan(self.mass):
            return False
        self.untried, self.next_action, self.next_weight = logits, logits.index(top), 1.0
        self._begin()
        return True

    def rank(self, logits: Array) -> bool:
        """Set the branch's logits, and open it if need be. Returns False if no move is legal."""
        if not len(logits):
            return False
        self.next_action = action = int(logits.argmax())
        self.top = top = logits.item(action)
        if not -_LARGEST_LOGIT < top < _LARGEST_LOGIT:
            if top == NEVER and self.node.legal is not None and not any(self.node.legal):
                return False
            if not math.isfinite(top):
                raise ValueError(f"a node's legal moves have the logits {logits.tolist()}")
            logits -= top
            self.top = 0.0
        self.untried = logits
        self.next_weight = 1.0
        self.mass = 0.0
        if self.children:
            for child in self.children:
                child.weight = self._take_weight(child.action)
        else:
            self._begin()
        return True

    def _begin(self) -> None:
        self.children = []
        self.passed = self.total = 0
        self.returns = 0.0
        self.has_looked_ahead = False

    def try_move(self, action: int) -> "Branch":
        child = Branch(action, self._take_weight(action))
        self.children.append(child)
        return child

    def try_next_move(self) -> "Branch":
        child = Branch(self.next_action, self.next_weight)
        self.children.append(child)
        self.untried[child.action] = NEVER
        self.has_looked_ahead = False
        return child

    def mean_value(self) -> float:
        return (self.value + self.returns) / (1 + self.total)

    def child_for(self, action: int) -> "Branch | None":
        for child in self.children or ():
            if child.action == action:
                return child
        return None

    def look_ahead(self) -> None:
        """Find the next move to try."""
        untried = self.untried
        if not self.mass:
            mass = sum_of(np.exp(untried)) * math.exp(-self.top)
            for child in self.children:
                mass += child.weight
            self.mass = mass
        if type(untried) is list:
            logit = max(untried)
            self.next_action = untried.index(logit)
        else:
            self.next_action = int(untried.argmax())
            logit = untried.item(self.next_action)
        self.next_weight = 0.0 if logit == NEVER else math.exp(logit - self.top) + LEAST_WEIGHT
        self.has_looked_ahead = True

    def _take_weight(self, action: int) -> float:
        weight = math.exp(self.untried.item(action) - self.top) + LEAST_WEIGHT
        self.untried[action] = NEVER
        self.has_looked_ahead = False
        return weight


def sum_of(numbers: Array) -> float:
    return float(numbers.dot(_ones(len(numbers))))


def logits_of(node: Node) -> Array:
    """A new array, with `NEVER` for each illegal move."""
    logits, legal = node.logits, node.legal
    if type(logits) is not np.ndarray:
        logits = as_array_or_list(logits)
    if legal is None:
        return np.array(logits, np.float64)
    if len(legal) != len(logits):
        raise ValueError(f"legal has {len(legal)} flags for {len(logits)} logits")
    return np.where(legal if type(legal) is np.ndarray else _flags(legal), logits, _NEVER_AS_ARRAY)


def _flags(legal: Any) -> Any:
    flags = as_array_or_list(legal)
    try:  # NumPy reads a list of Python's own integers several times more slowly than `bytes` does.
        return np.frombuffer(bytes(flags), np.uint8)
    except (TypeError, ValueError):
        return flags


def as_array_or_list(values: Any) -> Any:
    """Turn a tensor into a list, since it may be on a device or have a gradient."""
    return (
        values if type(values) is np.ndarray or not hasattr(values, "tolist") else values.tolist()
    )
