"""Environments that come with asyncrl. Importing this registers them with Gymnasium."""

import gymnasium

gymnasium.register("asyncrl/Catch-v0", "asyncrl.envs.catch:Catch")
gymnasium.register(
    "asyncrl/Atari-v0",
    "asyncrl.envs.atari:make",
    vector_entry_point="asyncrl.envs.atari:make_vector",
)
