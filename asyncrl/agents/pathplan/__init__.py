"""Informative path planning with an attention policy, after CAtNIPP (Cao et al. 2022)."""

import asyncrl
from asyncrl.agents.lazy import setup_and_learn
from asyncrl.agents.pathplan.playing import evaluate, play
from asyncrl.agents.pathplan.settings import Settings

__all__ = ["Settings", "evaluate", "learn", "play", "setup"]

setup, learn = setup_and_learn(__name__)
requirements = asyncrl.Requirements(single_env=True, learner_imports=(f"{__name__}.learning",))
