"""Many trees in arrays, which grow together: each simulation adds one node to every tree.

Node n of row r has the place n · rows + r in the arrays, so the roots come first, and one call of
`expand` fills one slice. A tree whose simulation ends where the game is over needs no new node. It
repeats its last move instead, so that `expand` always gets every row, and a legal move for each.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from asyncrl.nests.nest import Array
from asyncrl.search.nodes import Node, Result, third_player
from asyncrl.search.states import States, on_host

ExpandMany: TypeAlias = Callable[[Any, Any], Node]
Select: TypeAlias = Callable[[Array], Array]
"""A function from the places of some nodes to an action for each."""


class Forest:
    def __init__(self, roots: Node, expand: ExpandMany, simulations: int, discount: float) -> None:
        if roots.logits is None or len(shape := tuple(np.shape(on_host(roots.logits, float)))) != 2:
            raise ValueError("the roots need logits of shape (rows, actions)")
        self.rows, self.actions = shape
        self._expand = expand
        self._discount = discount
        self._count = 0
        """The number of nodes in each tree."""
        places = (simulations + 1) * self.rows
        self._states = States(roots.state, self.rows, simulations + 1)
        self._players = np.tile(self._per_row(roots.player, "player", np.int64), (2, 1))
        """Each tree's two players. They are the same until a second player appears."""

        # By place:
        self.values, self.returns, self._rewards = np.zeros((3, places))
        self.totals = np.zeros(places, np.int64)
        self._signs = np.ones(places)
        self._is_over = np.zeros(places, bool)
        # By place and action:
        self.logits, self.q = np.zeros((2, places, self.actions))
        self.visits, self._children = np.zeros((2, places, self.actions), np.int32)

        self._add(roots)
        self._lowest, self._highest = np.tile(self.values[: self.rows], (2, 1))
        """For each tree, the lowest and the highest of the root's value and every q so far."""
        self.playing = np.flatnonzero(~self._is_over[: self.rows])
        """The roots that have a move."""

    def simulate(self, first_actions: Array, select: Select) -> None:
        """One simulation in each tree. `first_actions` has one for each root that is `playing`."""
        # Each level has the trees that are still going down, their nodes, and their actions.
        levels = [(self.playing, self.playing, first_actions)]
        parents, actions = np.zeros((2, self.rows), np.int64)
        while True:
            rows, places, chosen = levels[-1]
            parents[rows], actions[rows] = places, chosen
            children = self._children[places, chosen]
            goes_on = (children > 0) & ~self._is_over[children]
            if not goes_on.any():
                break
            places = children[goes_on]
            levels.append((rows[goes_on], places, select(places)))
        self._grow(parents, actions)
        self._back_up(levels, self.values[self._children[parents, actions]])

    def result(self, actions: Array, policies: Array) -> Result:
        """End the search. The arguments have a row for each root that is `playing`."""
        self._states.release()
        roots = slice(self.rows)
        action = np.full(self.rows, -1)
        policy = np.zeros((self.rows, self.actions), np.float32)
        action[self.playing], policy[self.playing] = actions, policies
        visits = self.visits[roots].astype(np.int64)
        q = np.where(visits, self.q[roots], np.nan)
        return Result(action, policy, self.mean_values(roots), visits, q)

    def mean_values(self, places: Any) -> Array:
        return (self.values[places] + self.returns[places]) / (1 + self.totals[places])

    def spans(self, places: Array) -> Array:
        """The highest q less the lowest, for the tree of each of these places."""
        return (self._highest - self._lowest)[places % self.rows]

    def _grow(self, parents: Array, actions: Array) -> None:
        is_new = (self._children[parents, actions] == 0) & ~self._is_over[: self.rows]
        if not is_new.any():
            return
        # A root that is over has no move of its own to repeat, and borrows one.
        asked = np.where(self._is_over[: self.rows], self.playing[0], np.arange(self.rows))
        states = self._states.take(*np.divmod(parents[asked], self.rows))
        nodes = self._expand(states, self._states.beside(actions[asked]))
        if not isinstance(nodes, Node):
            raise TypeError(f"expand must return a Node, not a {type(nodes).__name__}")
        first = self._count * self.rows
        if nodes.logits is not None:
            self._states.put(self._count, nodes.state)
        self._add(nodes, is_new)
        self._children[parents[is_new], actions[is_new]] = first + np.flatnonzero(is_new)

    def _back_up(self, levels: list[tuple[Array, Array, Array]], values: Array) -> None:
        """Add a simulation's returns along its paths. `values` has each tree's leaf value."""
        for rows, places, chosen in reversed(levels):
            children = self._children[places, chosen]
            flips = self._signs[children] * self._signs[places]
            values[rows] = returns = self._rewards[children] + self._discount * (
                flips * values[rows]
            )
            self.visits[places, chosen] = visits = self.visits[places, chosen] + 1
            self.q[places, chosen] += (returns - self.q[places, chosen]) / visits
            seen = self._signs[places] * self.q[places, chosen]
            self._lowest[rows] = np.minimum(self._lowest[rows], seen)
            self._highest[rows] = np.maximum(self._highest[rows], seen)
            self.totals[places] += 1
            self.returns[places] += returns

    def _add(self, nodes: Node, is_used: Any = True) -> None:
        if nodes.chances is not None:
            raise ValueError("chance nodes are for the single searches, gumbel and puct")
        places = slice(self._count * self.rows, (self._count + 1) * self.rows)
        self._count += 1
        self.values[places] = values = self._per_row(nodes.value, "value", np.float64)
        self._rewards[places] = rewards = self._per_row(nodes.reward, "reward", np.float64)
        if (is_bad := ~np.isfinite(values + rewards) & is_used).any():
            row = is_bad.argmax()
            raise ValueError(f"row {row} has the value {values[row]} and the reward {rewards[row]}")
        legal = self._per_action(
            nodes.logits is not None if nodes.legal is None else nodes.legal, "legal", bool
        )
        self._is_over[places] = is_over = ~legal.any(1) | (nodes.logits is None)
        if nodes.logits is not None:
            logits = self._per_action(nodes.logits, "logits", np.float64)
            self.logits[places] = logits = np.where(legal, logits, -np.inf)
            if (is_bad := ~np.isfinite(logits.max(1)) & ~is_over & is_used).any():
                row = is_bad.argmax()
                raise ValueError(f"the legal moves of row {row} have the logits {logits[row]}")
        self._note_players(places, nodes, matters=(~is_over | (values != 0)) & is_used)

    def _note_players(self, places: slice, nodes: Node, matters: Array) -> None:
        players = self._per_row(nodes.player, "player", np.int64)
        first, second = self._players
        is_new = matters & (players != first) & (players != second)
        if (is_third := is_new & (first != second)).any():
            row = is_third.argmax()
            raise third_player(first[row], second[row], players[row])
        second[is_new] = players[is_new]
        self._signs[places] = np.where(players == first, 1.0, -1.0)

    def _per_row(self, values: Any, name: str, dtype: type) -> Array:
        return _spread(on_host(values, dtype), (self.rows,), name)

    def _per_action(self, values: Any, name: str, dtype: type) -> Array:
        return _spread(on_host(values, dtype), (self.rows, self.actions), name)


def _spread(values: Array, shape: tuple[int, ...], name: str) -> Array:
    """A bare number stands for every row."""
    if values.shape not in ((), shape):
        raise ValueError(f"a node's {name} must have shape {shape}, not {values.shape}")
    return np.broadcast_to(values, shape)
