"""Gumbel AlphaZero with a newcomer, a best and an arena, after Pirnay et al. (2023)."""

import asyncrl
from asyncrl.agents.lazy import function_of, setup_and_learn
from asyncrl.agents.selfplay.playing import evaluate, play
from asyncrl.agents.selfplay.settings import Settings

__all__ = [
    "Settings",
    "default_key",
    "evaluate",
    "evaluate_instances",
    "exportable",
    "learn",
    "mover",
    "play",
    "play_with_person",
    "rate_champions",
    "setup",
]

setup, learn = setup_and_learn(__name__, "serving")
evaluate_instances = function_of(f"{__name__}.instances", "evaluate_instances")
rate_champions = function_of(f"{__name__}.rating", "rate_champions")
play_with_person = function_of(f"{__name__}.terminal", "play_with_person")
default_key = function_of(f"{__name__}.trained", "default_key")
mover = function_of(f"{__name__}.trained", "mover")
exportable = function_of(f"{__name__}.trained", "exportable")
requirements = asyncrl.Requirements(
    single_env=True,
    learner_imports=(f"{__name__}.learning",),
    server_settings=("network", "network_kwargs"),
)
