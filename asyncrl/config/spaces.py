"""Looking at an environment, as for its spaces, where no actor has one.

The environment is made only for this. It gets what an actor's does: the thread or the process of
`env.mode`, a time limit there, and more tries.
"""

import functools
import inspect
import itertools
import time
from collections.abc import Callable
from typing import Any, TypeVar

from asyncrl.concurrency.blocking import BlockingCall
from asyncrl.concurrency.fork_server import ForkServer
from asyncrl.concurrency.remote import Remote
from asyncrl.concurrency.threads import start_thread
from asyncrl.config.env_failures import TRIES, cause_of, fix_for, pause_after
from asyncrl.errors import ConfigError
from asyncrl.log import log

T = TypeVar("T")

ENV_FORKS = ForkServer(["numpy.random", "asyncrl.config.environments", "asyncrl.rollout.simulator"])
"""Starts the processes of `env.mode = "process"`, with all that they need but the user's code."""

_LASTING = (ConfigError, AttributeError, ImportError, NameError, TypeError)
"""Errors that another try would meet again."""


def look_at_env(config: Any, look: Callable[[Any], T]) -> T:
    """What `look` finds in a new environment of this `Config`, which is then closed."""
    table = config.env
    if table.mode == "process":  # It is pickled, which the agent's settings may not bear.
        config = type(config)(env=table.for_its_process())
    read = functools.partial(_read, config.make_env, look)
    for failures in itertools.count():
        try:
            return _read_by_mode(read, table.mode, table.start_seconds(failures))
        except _LASTING:
            raise
        except Exception as error:
            if fix_for(error):
                raise ConfigError(f"cannot make the environment: {cause_of(error)}") from error
            if failures + 1 == TRIES:
                error.add_note(f"the environment failed {TRIES} times in a row: {cause_of(error)}")
                raise
            log.warning("remaking an environment that failed", during="make", cause=cause_of(error))
        time.sleep(pause_after(failures + 1))
    raise AssertionError


def spaces_of(env: Any) -> tuple[Any, Any]:
    return env.observation_space, env.action_space


def _read_by_mode(read: Callable[[], T], mode: str, seconds: float) -> T:
    if mode == "inline":
        return read()
    if mode == "thread":
        call = BlockingCall(read)
        start_thread("env", call.run)
        return call.result(seconds, "env.start_timeout")
    child = Remote(read, ENV_FORKS)
    try:
        return child.call("__call__", seconds=seconds, setting="env.start_timeout")
    finally:
        child.kill()


def _read(make: Callable[[], Any], look: Callable[[Any], T]) -> T:
    env = make()
    try:
        return look(env)
    finally:
        close = getattr(env, "close", None)
        if close and not inspect.iscoroutinefunction(close):
            close()
