"""Gumbel AlphaZero with a newcomer, a best and an arena, after Pirnay et al. (2023)."""

from asyncrl.agents.parts.lazy import setup_and_learn
from asyncrl.agents.selfplay.play import evaluate, play
from asyncrl.agents.selfplay.settings import Settings

__all__ = ["Settings", "evaluate", "learn", "play", "setup"]

setup, learn = setup_and_learn(__name__)
