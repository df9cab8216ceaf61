"""The tree that both single searches grow.

A simulation walks down from the root, by the moves that the search's `select` chooses and those
that chance draws, until it takes a move that is new. It awaits `expand` for that move's node, and
adds the node's value to the mean of each move on its path.

Nothing in a tree refers to itself, so its states are freed as soon as it is dropped.
"""

import asyncio
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from asyncrl.concurrency.tasks import all_of
from asyncrl.nests.nest import Array
from asyncrl.search.branch import NEVER, Branch, as_array_or_list, logits_of
from asyncrl.search.nodes import Expand, Node, Result, third_player


class Subtree(Node):
    """A node with what a search has found below it. The next search goes on in that same tree."""

    _branch: Branch
    _players: list[Any]

    @classmethod
    def of(cls, branch: Branch, players: list[Any]) -> "Subtree":
        subtree = cls(*branch.node)
        subtree._branch, subtree._players = branch, players
        return subtree

    def subtree(self, action: int) -> "Root":
        if (child := self._branch.child_for(action)) and child.node is not None:
            return Subtree.of(child, self._players)
        _check_legal(self, action)
        return Unexplored(self.state, (int(action),))


class Unexplored(NamedTuple):
    """A root below moves that were never searched. The next search expands them first."""

    earlier_state: Any
    actions: tuple[int, ...]

    def subtree(self, action: int) -> "Unexplored":
        return Unexplored(self.earlier_state, (*self.actions, int(action)))


Root: TypeAlias = Node | Unexplored
Select: TypeAlias = Callable[[Branch], Branch]
"""It is only called for a branch that has a child, and has looked ahead."""


async def reached(root: Unexplored, expand: Expand) -> Node:
    node = await expand(root.earlier_state, root.actions[0])
    for action in root.actions[1:]:
        _check_legal(node, action)
        node = await expand(node.state, action)
    return node


class Tree:
    def __init__(
        self,
        root: Node,
        expand: Expand,
        rng: np.random.Generator | None,
        discount: float,
        in_flight: int,
    ) -> None:
        if in_flight < 1:
            raise ValueError(f"in_flight must be 1 or more, not {in_flight!r}")
        if root.chances is not None:
            raise ValueError("the root is a chance node; draw its outcome, and search from there")
        self._expand = expand
        self._rng = rng
        self._discount = discount
        self._in_flight = in_flight
        self._players: list[Any] = getattr(root, "_players", None) or [root.player]
        self.root: Branch = getattr(root, "_branch", None) or Branch(0, 1.0)
        self._fill(self.root, Node(*root), None)  # A `Subtree` refers to its branch.
        self.logits = np.zeros(0) if root.logits is None else logits_of(root)
        """The root's logits, masked. The search may change them."""
        if not self.root.rank(self.logits.copy()):
            raise ValueError("the root has no legal move")
        known = [self.root.value, *(child.q for child in self.root.children if child.visits)]
        self.lowest, self.highest = sorted(self.root.sign * q for q in (min(known), max(known)))
        """The range of every q so far, for the first player.

        The root's value counts too. Otherwise a first move that ends the game would give a span of
        0, and no other move would be tried.
        """

    async def grow(self, first_moves: Iterator[Branch | None], select: Select) -> None:
        """Run a simulation through each of these children of the root. For None, `select` picks."""
        if self._in_flight > 1:
            await all_of(self.simulate(first_moves, select) for _ in range(self._in_flight))
        else:
            await self.simulate(first_moves, select)

    async def simulate(self, first_moves: Iterable[Branch | None], select: Select) -> None:
        expand = self._expand
        for child in first_moves:
            branch = self.root
            path = [branch]
            try:
                while branch.children is not None or branch.open():
                    if child is None:
                        is_ready = branch.has_looked_ahead
                        child = select(branch) if is_ready else self._choose(branch, select)
                    branch.passed += 1
                    child.started += 1
                    path.append(child)
                    if child.node is None:
                        if child.arrival:  # Another simulation is expanding it.
                            await child.arrival.wait()
                        else:
                            if self._in_flight > 1:
                                child.arrival, child.q = asyncio.Event(), branch.mean_value()
                            self._fill(child, await expand(branch.state, child.action), branch)
                            if child.chances is None:
                                break
                    branch, child = child, None
            except BaseException:
                _take_back(path)
                raise
            self._back_up(path)

    def statistics(self) -> tuple[Array, Array]:
        """The visits and the q of each of the root's actions."""
        count = len(self.root.untried)
        visits = np.zeros(count, np.int64)
        q = np.empty(count)
        q.fill(np.nan)
        for child in self.root.children:
            if child.visits:
                visits[child.action] = child.visits
                q[child.action] = child.q
        return visits, q

    def result(self, action: int, policy: Array, visits: Array, q: Array) -> Result:
        result = Result(action, policy.astype(np.float32), self.root.mean_value(), visits, q)
        vars(result)["_root"] = Subtree.of(self.root, self._players)
        return result

    def _choose(self, branch: Branch, select: Select) -> Branch:
        """Choose a move at a chance node, or at a branch that is not yet ready for `select`."""
        if branch.chances is not None:
            return self._draw(branch)
        if not branch.children:
            return branch.try_next_move()
        branch.look_ahead()
        return select(branch)

    def _draw(self, branch: Branch) -> Branch:
        chances = np.array(as_array_or_list(branch.chances), np.float64)
        if chances.ndim != 1 or not (abs(chances.sum() - 1) < 1e-3 and chances.min() >= 0):
            raise ValueError(f"a node's chances must be probabilities, not {chances.tolist()}")
        self._rng = self._rng or np.random.default_rng(0)
        ends = chances.cumsum()
        outcome = int(ends.searchsorted(ends[-1] * self._rng.random(), "right"))
        if (child := branch.child_for(outcome)) is None:
            branch.children.append(child := Branch(outcome, chances[outcome]))
        return child

    def _fill(self, branch: Branch, node: Node, parent: Branch | None) -> None:
        branch.state, logits, value, reward, _, player, branch.chances = node
        branch.value = value = float(value)
        branch.reward = reward = float(reward)
        if not math.isfinite(value + reward):
            raise ValueError(f"a node has the value {value} and the reward {reward}")
        players = self._players
        if player == players[0]:
            branch.sign = 1.0
        else:
            branch.sign = -1.0
            # A node where no one moves and nothing is at stake may name anyone.
            if player != players[-1] and (logits is not None or value):
                if len(players) == 2:
                    raise third_player(*players, player)
                players.append(player)
        if parent is not None:  # A draw of chance takes no time.
            discount = self._discount if parent.chances is None else 1.0
            branch.factor = discount * branch.sign * parent.sign
        branch.node = node
        if branch.arrival:
            branch.arrival.set()

    def _back_up(self, path: list[Branch]) -> None:
        child = path.pop()
        value = child.value
        lowest = self.lowest
        highest = self.highest
        for branch in reversed(path):
            value = child.reward + child.factor * value
            child.visits = visits = child.visits + 1
            child.q = q = child.q + (value - child.q) / visits
            branch.total += 1
            branch.returns += value
            q *= branch.sign
            if q < lowest:
                self.lowest = lowest = q
            elif q > highest:
                self.highest = highest = q
            child = branch


def _take_back(path: list[Branch]) -> None:
    """Undo a simulation that failed or was cancelled, since its tree may be searched again."""
    for branch, child in itertools.pairwise(path):
        branch.passed -= 1
        child.started -= 1
        if not child.visits:
            child.q = branch.mean_value()
    path[-1].arrival = None


def _check_legal(node: Node, action: int) -> None:
    if node.chances is not None:
        is_legal = 0 <= action < len(node.chances)
    else:
        logits = () if node.logits is None else logits_of(node)
        is_legal = 0 <= action < len(logits) and logits[action] != NEVER
    if not is_legal:
        raise ValueError(f"there is no subtree for the action {action!r}, which is not legal there")
