"""An object that lives in a child process, and whose methods are called from here.

The child comes from a fork server, and has two private pipes. It gets one call at a time, and the
others wait here in order. No thread waits for an answer: the loop reads the pipe.
"""

import asyncio
import contextlib
import math
import mmap
import os
import select
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from asyncrl.concurrency.threads import Done
from asyncrl.rollout.hosting import remote_messages
from asyncrl.rollout.hosting.fork_server import ForkServer

_LONGEST_POLL_SECONDS = 3600.0


class Remote:
    """The child gets a copy of `target`, and this process's folder, path and variables."""

    def __init__(self, target: object, forks: ForkServer) -> None:
        self._pack = remote_messages.Writer().pack
        setting = self._pack(os.getcwd(), (sys.path, dict(os.environ)))
        self._introduction = setting + self._pack(None, target)
        """The child's setting and its target, pickled. They are sent with the first call."""
        self._calls: deque[tuple[bytes, Done]] = deque()
        """The calls that have no answer yet. Only the first has been sent."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._cause_of_end = ""
        their_calls, self._call_pipe = os.pipe()
        self._answer_pipe, their_answers = os.pipe()
        memory = remote_messages.new_memory()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            for descriptor in (their_calls, their_answers, memory):
                theirs.callback(os.close, descriptor)
            for descriptor in (self._call_pipe, self._answer_pipe):
                ours.callback(os.close, descriptor)
            os.set_blocking(self._answer_pipe, False)
            shared = ours.enter_context(mmap.mmap(memory, 0))
            self._answers = remote_messages.Reader(self._answer_pipe, shared)
            ours.callback(forks.kill, forks.fork(their_calls, their_answers, memory))
            self._release = weakref.finalize(self, ours.pop_all().close)

    def start(self, method: str, args: tuple[Any, ...], done: Done) -> None:
        """Call the method, and then `done(result, error)` on the running loop."""
        if self._loop is None and not self._cause_of_end:
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._answer_pipe, self._receive)
        self._add(method, args, done)

    def call(self, method: str, *args: Any, seconds: float = math.inf, setting: str = "") -> Any:
        """Call the method, and block until it answers. `setting` names the time limit in errors."""
        outcomes: list[tuple[Any, Exception | None]] = []
        self._add(method, args, lambda *outcome: outcomes.append(outcome))
        deadline = time.monotonic() + seconds
        while not outcomes:
            left = deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError(f"it took over {setting}, {seconds:g} s")
            poll = select.poll()
            poll.register(self._answer_pipe, select.POLLIN)
            poll.poll(1000 * min(left, _LONGEST_POLL_SECONDS))
            self._receive()
        ((result, error),) = outcomes
        if error:
            raise error
        return result

    def kill(self) -> None:
        self._end("its process was killed")

    def _add(self, method: str, args: tuple[Any, ...], done: Callable[..., object]) -> None:
        if self._cause_of_end:
            done(None, RuntimeError(self._cause_of_end))
            return
        self._calls.append((self._introduction + self._pack(method, args), done))
        self._introduction = b""
        if len(self._calls) == 1:
            self._send_next()

    def _send_next(self) -> None:
        try:
            remote_messages.write(self._call_pipe, self._calls[0][0])
        except BrokenPipeError:
            return  # The other pipe will say how the child has ended.

    def _receive(self) -> None:
        try:
            failure, result = self._answers.receive()
        except BlockingIOError:  # The rest is to come, or a blocking `call` has read it.
            return
        except EOFError:
            self._end("its process has ended")
        except Exception as error:  # Unpickling runs the user's code.
            self._end(f"the answer of its process cannot be read: {error!r}")
        else:
            self._on_message(result, failure)

    def _on_message(self, result: Any, error: Any) -> None:
        if type(error) is int:  # from the fork server
            self._end(f"its process ended with status {error}")
            return
        _, done = self._calls.popleft()
        if self._calls:
            self._send_next()
        done(result, error)

    def _end(self, cause: str) -> None:
        if self._cause_of_end:
            return
        self._cause_of_end = cause
        if self._loop and not self._loop.is_closed():
            self._loop.remove_reader(self._answer_pipe)
        self._release()
        while self._calls:
            _, done = self._calls.popleft()
            done(None, RuntimeError(cause))
