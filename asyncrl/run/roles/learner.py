"""The role of a run's learner."""

import importlib
from collections.abc import Coroutine
from typing import Any

from asyncrl.config.agents import load_agent
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError
from asyncrl.learner.learner import Learner, LearnersClient, keep_learning
from asyncrl.run.roles.records import LearnerRole
from asyncrl.run.roles.seeding import import_torch_for, prepare_process


async def run_learner(role: LearnerRole, config: Config) -> None:
    agent = load_agent(config.agent, config.import_paths)
    learn = agent.learn
    if learn is None:
        raise ConfigError(f"the agent {config.agent!r} defines no learn")

    def start(learner: Learner) -> Coroutine[Any, Any, None]:
        prepare_process(config, config.learner.threads)
        return learn(client, config, learner)

    # These take seconds, which the server needs anyway before it can be connected to.
    import_torch_for(config)
    for module in agent.requirements.learner_imports:
        importlib.import_module(module)
    async with LearnersClient(role.server, role.timeout) as client:
        client.stay_with(client.identity)
        await keep_learning(client, config, start)
