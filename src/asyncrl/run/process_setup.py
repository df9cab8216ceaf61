"""What the runner sets for a whole process. Only the CLI and its children call this."""

import logging
import os
import random
from pathlib import Path

import numpy as np

from asyncrl.adapters.log import printable
from asyncrl.rollout.config import Config


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def log_to_stderr(source: str = "", handler: logging.Handler | None = None) -> None:
    handler = handler or logging.StreamHandler()
    label = f"{source}: " if source else ""
    handler.setFormatter(_Formatter(f"%(asctime)s %(levelname)s {label}%(message)s", "%H:%M:%S"))
    logger = logging.getLogger("asyncrl")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def prepare_torch(config: Config, threads: int | None) -> None:
    """Seed alike in the server and the learner, so that both build the same first weights."""
    import torch  # Workers do not call this, and so never load it.

    torch.set_num_threads(threads or max(1, (usable_cores() - config.rollout.workers) // 2))
    torch.manual_seed(config.seed)
    np.random.seed(config.seed % (1 << 32))
    random.seed(config.seed)


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, within a container's CPU limit."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return max(1, min(cores, quota // period))
    return cores
