"""Seeding a process's global generators."""

import random
import sys

import numpy as np


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % (1 << 32))
    seed_torch(seed)


def seed_torch(seed: int) -> None:
    """If it has been imported."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
