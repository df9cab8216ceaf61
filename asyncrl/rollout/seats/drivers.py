"""Running an environment's script, for `Seats`.

An inline step runs inside `Seats.act`. After a step in a thread or a process, a callback resumes
the script. Each environment also has a task, but that only makes it, closes it, and awaits its own
coroutines. Going through the task for each step would cost as much as a quick step does.
"""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.rollout.environment import Environment, EnvironmentFailed
from asyncrl.rollout.hosting.hosts import Call
from asyncrl.rollout.seats.game_script import GameScript
from asyncrl.rollout.seats.scripts import ACTIONS, Script, play_single
from asyncrl.rollout.seats.teams import Seating
from asyncrl.rollout.seats.vector_script import VectorScript
from asyncrl.rollout.vector import VectorEnvironment


class Driver:
    """Runs the script of an environment, and starts it again after a failure.

    `index` is the position of the environment's actor in the list that `Seats` was given.
    """

    def __init__(self, env: Environment, index: int, seating: Seating) -> None:
        self._env = env
        self._index = index
        self._seating = seating
        self._send: Callable[[Any], Any]
        """The `send` of the generator that `_new_script` has made."""
        self.pending: Any = None
        """The call that is under way, if it could not answer at once."""
        self._since = 0.0
        self._events: asyncio.Queue[Any]
        """What the script tells the task: a call to await, its error, or None when it has ended."""

    async def run(self) -> None:
        """The environment's task: make it, run its script, and remake it after a failure."""
        while True:
            await self._env.make()
            try:
                return await self._follow(self._new_script())
            except Exception as error:
                failure = await self._env.failed(error)
                if self._seating.once or not isinstance(failure, EnvironmentFailed):
                    raise failure from error

    def resume(self, value: Any) -> None:
        """Send a value to the script, and run it until it has to wait."""
        try:
            while (value := self._send(value)) is not ACTIONS:
                kind = type(value)
                if kind is Call or (kind is not tuple and inspect.isawaitable(value)):
                    self._wait_for(value)
                    return
        except StopIteration:
            self._events.put_nowait(None)
        except ConfigError as error:  # It may have left half a row, which no one must take.
            self._seating.error = error
        except Exception as error:
            self._events.put_nowait(error)

    def _new_script(self) -> Script:
        if isinstance(self._env, VectorEnvironment):
            return VectorScript(self._env, self._index, self._seating, self.resume).play()
        if self._env.multi_agent:
            return GameScript(self._env, self._seating, self.resume).play()
        return play_single(self._env, self._index, self._seating, self.resume)

    async def _follow(self, script: Script) -> None:
        self._send = script.send
        self._events = asyncio.Queue()
        result = None
        try:
            while True:
                self._go_on(result)
                event = await self._events.get()
                if event is None:
                    return
                if isinstance(event, Exception):
                    raise event
                result = await self._env.in_time(event)
        finally:
            self._abandon_call()
            script.close()
            self._seating.wake()

    def _go_on(self, result: Any) -> None:
        self.pending = None
        self.resume(result)
        self._seating.wake()

    def _wait_for(self, call: Any) -> None:
        self.pending = call
        if type(call) is Call and not call.done():
            self._since = time.perf_counter()
            self._env.watchdog.begin(self._on_timeout)
            call.listener = self._on_done
        else:  # An async environment's own, which may count on staying in one task.
            self._events.put_nowait(call)

    def _on_done(self, result: Any, error: Exception | None) -> None:
        self._env.watchdog.end()
        self._env.tally.awaited_seconds += time.perf_counter() - self._since
        if error:
            self._abandon_call()
            self._events.put_nowait(error)
        else:
            self._go_on(result)

    def _on_timeout(self) -> None:
        self._abandon_call()
        self._events.put_nowait(self._env.watchdog.error())

    def _abandon_call(self) -> None:
        call, self.pending = self.pending, None
        self._env.watchdog.end()
        if inspect.iscoroutine(call):
            call.close()
        elif isinstance(call, Call):
            call.listener = None
            call.cancel()
