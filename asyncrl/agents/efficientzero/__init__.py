"""EfficientZero (Ye et al. 2021): search in a learned model, with reanalysed targets."""

import asyncrl
from asyncrl.agents.efficientzero.playing import evaluate, play
from asyncrl.agents.efficientzero.reanalysis import reanalyse
from asyncrl.agents.efficientzero.settings import Settings
from asyncrl.agents.lazy import setup_and_learn

__all__ = ["Settings", "evaluate", "learn", "play", "roles", "setup"]

setup, learn = setup_and_learn(__name__, "planning")
roles = {"reanalyse": reanalyse}
requirements = asyncrl.Requirements(
    env=True, single_env=True, strict_observations=True, learner_imports=(f"{__name__}.learning",)
)
