"""DQN in the manner of Ape-X (Horgan et al. 2018): double, dueling, n-step and prioritised."""

import asyncrl
from asyncrl.agents.dqn.playing import play_together
from asyncrl.agents.dqn.settings import Settings
from asyncrl.agents.lazy import function_of, setup_and_learn
from asyncrl.agents.spaces.teams import evaluate

__all__ = ["Settings", "evaluate", "exportable", "learn", "play_together", "setup"]

setup, learn = setup_and_learn(__name__, "network")
exportable = function_of(f"{__name__}.network", "exportable")
requirements = asyncrl.Requirements(
    env=True,
    single_env=True,
    strict_observations=True,
    learner_imports=(f"{__name__}.learning",),
    server_settings=("network", "network_kwargs"),
)
