"""Searches that read as sequential code. Run many at once, and their model calls share batches."""

from asyncrl.search.gumbel_search import gumbel
from asyncrl.search.puct_search import puct
from asyncrl.search.rollout_search import Estimates, Game, rollouts
from asyncrl.search.tree import Node, Result

__all__ = ["Estimates", "Game", "Node", "Result", "gumbel", "puct", "rollouts"]
