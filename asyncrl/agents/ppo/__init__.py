"""PPO (Schulman et al. 2017) on any Gymnasium environment."""

from asyncrl.agents.parts.lazy import setup_and_learn
from asyncrl.agents.ppo.play import play
from asyncrl.agents.ppo.settings import Settings

__all__ = ["Settings", "learn", "play", "setup"]

setup, learn = setup_and_learn(__name__)
