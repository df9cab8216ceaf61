"""PPO (Schulman et al. 2017) on any Gymnasium environment.

`setup` and `learn` import their modules when called, so that workers never load torch.
"""

import asyncrl
from asyncrl.agents.ppo.play import play
from asyncrl.agents.ppo.settings import Settings

__all__ = ["Settings", "learn", "play", "setup"]


def setup(server: asyncrl.Server, config: asyncrl.Config) -> None:
    from asyncrl.agents.ppo import serving

    serving.setup(server, config)


async def learn(client: asyncrl.Client, config: asyncrl.Config, learner: asyncrl.Learner) -> None:
    from asyncrl.agents.ppo import learning

    await learning.learn(client, config, learner)
