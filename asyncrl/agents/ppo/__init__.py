"""PPO (Schulman et al. 2017) on any Gymnasium or PettingZoo environment."""

import asyncrl
from asyncrl.agents.lazy import function_of, setup_and_learn
from asyncrl.agents.ppo.playing import play_together
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.spaces.teams import evaluate

__all__ = [
    "Settings",
    "evaluate",
    "exportable",
    "learn",
    "play_together",
    "rate_champions",
    "setup",
]

setup, learn = setup_and_learn(__name__, "serving")  # `serving.setup` and `learning.learn`
exportable = function_of(f"{__name__}.serving", "exportable")
rate_champions = function_of(f"{__name__}.rating", "rate_champions")
requirements = asyncrl.Requirements(
    env=True,
    strict_observations=True,
    learner_imports=(f"{__name__}.learning",),
    server_settings=("network", "network_kwargs"),
)
