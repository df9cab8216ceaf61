"""Where an environment runs, by `env.mode`: on the loop, in a thread, or in a process of its own.

A host holds one `Simulator`, from its making to its closing. A host's calls return either the
result or something to await. Attributes are read without `await`, so reading one blocks the loop
until the simulator answers.
"""

import asyncio
import functools
import math
import pickle
from collections.abc import Awaitable
from typing import Any

from asyncrl.concurrency.blocking import BlockingCall
from asyncrl.concurrency.clocks import Watchdog
from asyncrl.concurrency.serial import is_serial
from asyncrl.concurrency.tasks import resolve
from asyncrl.concurrency.threads import Done, Threads
from asyncrl.config.schema import Config
from asyncrl.rollout.hosting.fork_server import ENV_FORKS
from asyncrl.rollout.hosting.remote import Remote
from asyncrl.rollout.hosting.simulator import Attribute, ChildSimulator, Simulator

_START_TIMEOUT = "env.start_timeout"


class Call(asyncio.Future[Any]):
    """A call to another thread or process. Await it, or set `listener`, which is called sooner."""

    listener: Done | None = None
    """Under `Seats`, it is `Driver._on_done`."""

    def finish(self, result: Any, error: Exception | None) -> None:
        if self.listener:
            self.listener(result, error)
        else:
            resolve(self, result, error)


class Host:
    """Runs the environment inline, on the loop. It is also the base of the other hosts."""

    def __init__(self, config: Config, is_for_evaluation: bool, seed: int) -> None:
        self._simulator = Simulator(config, is_for_evaluation)

    @property
    def player(self) -> Any:
        """The object with `reset` and `step`. Inline it is the environment, which saves a call."""
        return self._simulator.env

    async def make(self, seconds: float) -> None:
        """Make the environment within `seconds`."""
        self.make_blocking(seconds)

    def make_blocking(self, seconds: float) -> None:
        self._simulator.make()

    def attribute(self, name: str) -> Any:
        return getattr(self._simulator.env, name)

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of the `Simulator`."""
        return getattr(self._simulator, method)(*args)

    def close(self) -> Any:
        return self.call("close")

    def abandon(self) -> None:
        """Drop the environment at once, whether it has closed or not."""


class _OffLoop(Host):
    """A host off the loop, whose calls give futures."""

    @property
    def player(self) -> Any:
        return self

    def reset(self, **options: Any) -> Awaitable[Any]:
        return self.call("reset", options)

    def step(self, action: Any) -> Awaitable[Any]:
        return self.call("step", action)

    async def _call_to_start(self, method: str, seconds: float) -> Any:
        watchdog = Watchdog(seconds, _START_TIMEOUT)
        try:
            with watchdog:
                return await self.call(method)
        finally:
            watchdog.stop()


class InThread(_OffLoop):
    """The environment is made and used in one thread, as simulators with a GL context need."""

    def __init__(self, config: Config, is_for_evaluation: bool, seed: int) -> None:
        super().__init__(config, is_for_evaluation, seed)
        self._thread = Threads("env")
        self._is_closing = False

    async def make(self, seconds: float) -> None:
        await self._call_to_start("make", seconds)

    def make_blocking(self, seconds: float) -> None:
        if is_serial():  # Its "thread" is this one.
            self._simulator.make()
            return
        making = BlockingCall(self._simulator.make)
        self._thread.run(making.run)
        making.result(seconds, _START_TIMEOUT)

    def call(self, method: str, *args: Any) -> Call:
        call = Call()
        self._thread.start(functools.partial(getattr(self._simulator, method), *args), call.finish)
        return call

    def close(self) -> Awaitable[None]:
        return asyncio.shield(self._begin_closing())

    def abandon(self) -> None:
        """If the thread is stuck, it still closes its environment should it ever come free."""
        if not self._is_closing:
            self._begin_closing()
        self._thread.dismiss()

    def _begin_closing(self) -> asyncio.Future[None]:
        self._is_closing = True
        closing = self.call("close")
        closing.add_done_callback(lambda done: done.exception())  # No one may be waiting by then.
        return closing


class InProcess(_OffLoop):
    """Runs the environment in a child process, which can be killed if it is stuck."""

    def __init__(self, config: Config, is_for_evaluation: bool, seed: int) -> None:
        self._child = Remote(ChildSimulator(config, is_for_evaluation, seed), ENV_FORKS)
        self._timeout = config.env.timeout
        self._is_serial = is_serial()
        self._declared: dict[str, Any] = {}
        """Copies of the environment's spaces and metadata, which agents may read at every step."""

    async def make(self, seconds: float) -> None:
        # Not timed: many children that start together are slow, and this import has worked before.
        await self.call("load")
        await self._call_to_start("make", seconds)
        self._keep(await self._call_to_start("declared", seconds))

    def make_blocking(self, seconds: float) -> None:
        self._child.call("load")
        self._wait_for("make", (), seconds, _START_TIMEOUT)
        self._keep(self._wait_for("declared", (), seconds, _START_TIMEOUT))

    def attribute(self, name: str) -> Any:
        return self._declared[name] if name in self._declared else self.read((name,))

    def read(self, path: tuple[str, ...]) -> Any:
        return self._value_of(path, self.call_blocking("read", path))

    def call(self, method: str, *args: Any) -> Call:
        call = Call()
        if not self._is_serial:
            self._child.start(method, args, call.finish)
            return call
        try:  # Children answer in any order, and a serial run must repeat.
            call.set_result(self._child.call(method, *args))
        except Exception as error:
            call.set_exception(error)
        return call

    def call_blocking(self, method: str, *args: Any) -> Any:
        return self._wait_for(method, args, self._timeout, "env.timeout")

    def abandon(self) -> None:
        self._child.kill()

    def _keep(self, declared: dict[str, Attribute]) -> None:
        for name, attribute in declared.items():
            if attribute.exists:
                self._declared[name] = self._value_of((name,), attribute)

    def _wait_for(self, method: str, args: tuple[Any, ...], seconds: float, setting: str) -> Any:
        limit = math.inf if self._is_serial else seconds
        return self._child.call(method, *args, seconds=limit, setting=setting)

    def _value_of(self, path: tuple[str, ...], attribute: Attribute) -> Any:
        if not attribute.exists:
            raise AttributeError(f"the environment has no attribute {'.'.join(path)!r}")
        return (
            _InChild(self, path) if attribute.pickled is None else pickle.loads(attribute.pickled)
        )


class _InChild:
    """A proxy for an attribute that stays in the child. It is called, read and set there."""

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
