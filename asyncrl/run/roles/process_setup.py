"""What the runner sets for a whole process. Only the CLI and its children call this."""

import datetime
import importlib.abc
import importlib.machinery
import logging
import os
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from asyncrl.config.schema import Config
from asyncrl.log import printable
from asyncrl.run.cores import default_threads
from asyncrl.run.folder import to_json

JSON_LOGS_VARIABLE = "ASYNCRL_JSON_LOGS"


def logs_are_json() -> bool:
    return os.environ.get(JSON_LOGS_VARIABLE, "") not in ("", "0")


class _Formatter(logging.Formatter):
    def __init__(self, source: str) -> None:
        label = f"{source}: ".replace("%", "%%") if source else ""
        super().__init__(f"%(asctime)s %(levelname)s {label}%(message)s", "%H:%M:%S")
        self._source = source or "main"

    def format(self, record: logging.LogRecord) -> str:
        if not logs_are_json():
            return printable(super().format(record))
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat()
        fields = getattr(record, "fields", {"event": record.getMessage()})
        own = {"time": time, "level": record.levelname.lower(), "process": self._source}
        return to_json(fields | own)


def log_to_stderr(source: str = "", handler: logging.Handler | None = None) -> None:
    handler = handler or logging.StreamHandler()
    handler.setFormatter(_Formatter(source))
    logger = logging.getLogger("asyncrl")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def prepare_torch(config: Config, threads: int | None) -> None:
    """Seed alike in the server and the learner, so that both build the same first weights."""
    np.random.seed(config.seed % (1 << 32))
    random.seed(config.seed)

    def prepare(torch: ModuleType) -> None:
        torch.set_num_threads(threads or default_threads(config))
        torch.manual_seed(config.seed)

    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _AfterTorch)]
    if "torch" in sys.modules:
        prepare(sys.modules["torch"])
    else:
        sys.meta_path.insert(0, _AfterTorch(prepare))


class _AfterTorch(importlib.abc.MetaPathFinder):
    """Calls back once torch is imported. That takes seconds, and a NumPy agent never needs it."""

    def __init__(self, callback: Callable[[ModuleType], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_call_back(module: ModuleType) -> None:
                execute(module)
                self._callback(module)

            spec.loader.exec_module = execute_and_call_back
        return spec
