"""Where an environment runs, by `env.mode`: on the loop, in a thread, or in a process of its own.

A host holds one `Simulator`, from its making to its closing. Its `reset` and `step` give the result
or something to await. Attributes are read without `await`, so they hold the loop up if they have to
wait for the simulator.
"""

import asyncio
import functools
import inspect
import pickle
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from asyncrl.concurrency.blocking import BlockingCall
from asyncrl.concurrency.remote import Remote
from asyncrl.concurrency.serial import is_serial
from asyncrl.concurrency.threads import Threads
from asyncrl.concurrency.watchdog import Watchdog
from asyncrl.config.schema import Config
from asyncrl.rollout.normalisers import Statistics
from asyncrl.rollout.simulator import Attribute, ChildSimulator, Simulator

T = TypeVar("T")


class Host:
    """The host of "inline", where nothing can time out but what is awaited."""

    def __init__(self, config: Config, statistics: Statistics, seed: int) -> None:
        self._simulator = Simulator(config, statistics)

    @property
    def player(self) -> Any:
        """What has `reset` and `step`. Here it is the environment itself, which saves a call."""
        return self._simulator.env

    async def make(self, seconds: float) -> list[str]:
        """As `Simulator.make`."""
        return self.make_blocking(seconds)

    def make_blocking(self, seconds: float) -> list[str]:
        return self._simulator.make()

    def attribute(self, name: str) -> Any:
        return getattr(self._simulator.env, name)

    def action_masks(self) -> Any:
        return self._simulator.action_masks()

    async def statistics(self) -> Statistics:
        return self._simulator.statistics()

    async def close(self) -> None:
        if inspect.isawaitable(closing := self._simulator.close()):
            await closing

    def abandon(self) -> None:
        """Let go of it at once, whether it has closed or not."""


class InThread(Host):
    """The environment is made and used in one thread, as simulators with a GL context need."""

    def __init__(self, config: Config, statistics: Statistics, seed: int) -> None:
        super().__init__(config, statistics, seed)
        self._thread = Threads("env")
        self._is_closing = False

    @property
    def player(self) -> Any:
        return self

    async def make(self, seconds: float) -> list[str]:
        watchdog = Watchdog(seconds, "env.start_timeout")
        try:
            with watchdog:
                return await self._thread.run(self._make)
        finally:
            watchdog.stop()

    def make_blocking(self, seconds: float) -> list[str]:
        return self._wait_for(self._make, seconds, "env.start_timeout")

    def reset(self, **options: Any) -> Awaitable[Any]:
        return self._thread.run(self._call, "reset", options)

    def step(self, action: Any) -> Awaitable[Any]:
        return self._thread.run(self._call, "step", action)

    def action_masks(self) -> Awaitable[Any]:
        return self._thread.run(self._call, "action_masks")

    async def statistics(self) -> Statistics:
        return await self._thread.run(self._call, "statistics")

    async def close(self) -> None:
        await asyncio.shield(self._begin_closing())

    def abandon(self) -> None:
        """A thread that is stuck still closes its environment, if it ever gets free."""
        if not self._is_closing:
            self._begin_closing()
        self._thread.dismiss()

    def _begin_closing(self) -> asyncio.Future[None]:
        self._is_closing = True
        closing = self._thread.run(self._call, "close")
        closing.add_done_callback(lambda done: done.exception())  # No one may be waiting by then.
        return closing

    def _make(self) -> list[str]:
        return self._call("make")

    def _call(self, method: str, *args: Any) -> Any:
        return getattr(self._simulator, method)(*args)

    def _wait_for(self, function: Callable[[], T], seconds: float, setting: str) -> T:
        if is_serial():  # Its "thread" is this one.
            return function()
        call = BlockingCall(function)
        self._thread.run(call.run)
        return call.result(seconds, setting)


class InProcess(InThread):
    """The thread talks to a child. A child that is stuck can be killed."""

    def __init__(self, config: Config, statistics: Statistics, seed: int) -> None:
        super().__init__(config, statistics, seed)
        self._child = Remote(ChildSimulator(config, statistics, seed))
        self._timeout = config.env.timeout
        self._declared: dict[str, Any] = {}
        """Copies of its spaces and its metadata, which agents read at any step."""

    async def make(self, seconds: float) -> list[str]:
        # Not timed: many children that start together are slow, and this import has worked before.
        await self._thread.run(self._call, "load")
        return await super().make(seconds)

    def make_blocking(self, seconds: float) -> list[str]:
        self._wait_for(functools.partial(self._call, "load"), float("inf"), "")
        return super().make_blocking(seconds)

    def attribute(self, name: str) -> Any:
        return self._declared[name] if name in self._declared else self.read((name,))

    def read(self, path: tuple[str, ...]) -> Any:
        return self._value_of(path, self.call_blocking("read", path))

    def call_blocking(self, method: str, *args: Any) -> Any:
        call = functools.partial(self._call, method, *args)
        return self._wait_for(call, self._timeout, "env.timeout")

    def abandon(self) -> None:
        self._child.kill()
        super().abandon()

    def _make(self) -> list[str]:
        afresh = super()._make()
        for name, attribute in self._call("declared").items():
            if attribute.exists:
                self._declared[name] = self._value_of((name,), attribute)
        return afresh

    def _call(self, method: str, *args: Any) -> Any:
        return self._child.call(method, *args)

    def _value_of(self, path: tuple[str, ...], attribute: Attribute) -> Any:
        if not attribute.exists:
            raise AttributeError(f"the environment has no attribute {'.'.join(path)!r}")
        return (
            _InChild(self, path) if attribute.pickled is None else pickle.loads(attribute.pickled)
        )


class _InChild:
    """Stands for an attribute that stays in the child. It is called, read and set there."""

    _host: InProcess
    _path: tuple[str, ...]

    def __init__(self, host: InProcess, path: tuple[str, ...]) -> None:
        vars(self).update(_host=host, _path=path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._host.read((*self._path, name))

    def __setattr__(self, name: str, value: Any) -> None:
        self._host.call_blocking("invoke", (*self._path, "__setattr__"), (name, value), {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._host.call_blocking("invoke", self._path, args, kwargs)


HOSTS: dict[str, type[Host]] = {"inline": Host, "thread": InThread, "process": InProcess}
