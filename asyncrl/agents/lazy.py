"""Naming an agent's `setup` and `learn` without importing them, so workers never load torch."""

import importlib
from collections.abc import Callable, Coroutine
from typing import Any

import asyncrl

Setup = Callable[[asyncrl.Server, asyncrl.Config], None]
Learn = Callable[[asyncrl.Client, asyncrl.Config, asyncrl.Learner], Coroutine[Any, Any, None]]


def setup_and_learn(package: str, serving: str = "network") -> tuple[Setup, Learn]:
    """Returns `setup` from the module named `serving`, and `learn` from the module `learning`."""

    def setup(server: asyncrl.Server, config: asyncrl.Config) -> None:
        importlib.import_module(f"{package}.{serving}").setup(server, config)

    async def learn(
        client: asyncrl.Client, config: asyncrl.Config, learner: asyncrl.Learner
    ) -> None:
        await importlib.import_module(f"{package}.learning").learn(client, config, learner)

    return setup, learn


def function_of(module: str, name: str) -> Callable[..., Any]:
    """A stand-in for a function, which imports the function's module when it is called."""
    return lambda *args: getattr(importlib.import_module(module), name)(*args)
