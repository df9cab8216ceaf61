"""The global seeds and torch's threads, in a process that the runner owns."""

import importlib.util
import secrets
import sys

import numpy as np

from asyncrl.config.agents import load_agent
from asyncrl.config.schema import Config
from asyncrl.process import seed_globals
from asyncrl.run.cores import default_threads


def prepare_process(config: Config, threads: int | None) -> None:
    """Seed alike in the server and the learner, so that both build the same first weights."""
    import_torch_for(config)
    set_seeds_and_threads(config.seed, threads or default_threads(config))


def import_torch_for(config: Config) -> None:
    """Import torch now, to seed it. An agent may import it only inside `setup` and `learn`."""
    requirements = load_agent(config.agent, config.import_paths).requirements
    if requirements.torch and "torch" not in sys.modules and importlib.util.find_spec("torch"):
        importlib.import_module("torch")


def set_seeds_and_threads(seed: int, threads: int) -> None:
    seed_globals(seed)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)


def seed_worker(seed: int, first_actor: int) -> None:
    """Give each worker its own seed, for agents that draw from the global generators."""
    seed_globals(int(np.random.SeedSequence([seed, first_actor]).generate_state(1)[0]))


def seed_replica() -> None:
    """Give a replica its own noise. Call it after `setup`, which must match the primary's.

    The seed is random, since replicas that are started by hand have no number to tell them apart.
    """
    seed_globals(secrets.randbits(63))
