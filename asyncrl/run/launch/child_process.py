"""Starting a role in a child process on this machine.

The child is a new interpreter and never a fork, since neither ZeroMQ nor CUDA survives a fork. Its
standard input stays open as a lifeline: when that closes, the child knows that its parent has gone.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import psutil

from asyncrl.concurrency.clocks import ListeningClock
from asyncrl.concurrency.threads import start_thread
from asyncrl.config.loading import table_of
from asyncrl.config.objects import givens_of
from asyncrl.config.schema import Config
from asyncrl.log import log
from asyncrl.rollout.registered import pickled_spec
from asyncrl.run.launch.launcher import Launched, Launcher, Watcher
from asyncrl.run.roles.records import (
    STOP_SIGNALS,
    Assignment,
    Event,
    LearnerRole,
    Role,
    WorkerRole,
    from_line,
    to_line,
)

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_LONGEST_LINE = 1 << 20  # A progress bar never ends its line.
_TICK_SECONDS = 0.5
_MOST_UNHEARD = 64  # events that wait for the loop. Later ones wait in the child.


def in_children(
    config: Config,
    watcher: Watcher,
    secret: str | None = None,
    cores: Mapping[type, list[int]] | None = None,
) -> Launcher:
    """A launcher of child processes. `cores` has the cores for each class of role."""
    # Once, so that a child that is restarted gets what the first one did.
    objects = [(keys, given.pickled()) for keys, given in givens_of(table_of(config))]
    env_spec = pickled_spec(config.env.id)

    def launch(role: Role) -> Launched:
        assignment = Assignment.of(role, config, secret)
        assignment.cores = (cores or {}).get(type(role), [])
        assignment.objects, assignment.env_spec = objects, env_spec
        return Child(assignment, watcher)

    return launch


class Child(Launched):
    def __init__(self, assignment: Assignment, watcher: Watcher) -> None:
        super().__init__(assignment.role.name, watcher)
        self._loop = asyncio.get_running_loop()
        assignment.sys_path = [os.path.abspath(path) for path in sys.path]
        first_line = to_line(assignment).encode()
        is_worker = isinstance(assignment.role, WorkerRole)
        self._is_learner = isinstance(assignment.role, LearnerRole)
        self._freeze_watch: asyncio.Task[None] | None = None
        self._room = threading.Semaphore(_MOST_UNHEARD)
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # The host may have set a default timeout.
        theirs.setblocking(True)
        program = [sys.executable, "-P", "-m", "asyncrl.run.roles.child"]
        # The child inherits this mask, so Ctrl-C cannot reach it before it ignores the signal.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._process = subprocess.Popen(
                [*program, str(theirs.fileno()), self.name],
                stdin=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=_ONE_THREAD | os.environ if is_worker else None,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if self._is_learner:  # A run can do without a frozen worker.
            timeout = assignment.config["server"]["session_timeout"]
            self._freeze_watch = asyncio.create_task(self._kill_if_frozen(timeout))
        start_thread("child", self._watch, first_line, ours, theirs)

    def request_stop(self, cause: str) -> None:
        """A learner ignores these signals, since it hears of its run's stop from the server."""
        self._process.send_signal(signal.SIGKILL if self._is_learner else STOP_SIGNALS[cause])

    def kill(self) -> None:
        self._process.kill()

    async def _kill_if_frozen(self, timeout: float) -> None:
        clock = ListeningClock(_TICK_SECONDS)  # Ctrl-Z stops this process too.
        last_running = 0.0
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(self._process.pid)
            while clock.read() - last_running < timeout:
                await asyncio.sleep(_TICK_SECONDS)
                if process.status() != psutil.STATUS_STOPPED:
                    last_running = clock.read()
            log.warning("killing a frozen process", name=self.name, seconds=timeout)
            self.kill()

    def _watch(self, first_line: bytes, ours: socket.socket, theirs: socket.socket) -> None:
        """Watch the child from threads. asyncio's own way installs a global child watcher."""
        assert self._process.stdin is not None
        output = start_thread("output", self._relay_output)
        events = start_thread("events", self._relay_events, ours)
        with contextlib.suppress(OSError), self._process.stdin as lifeline:
            lifeline.write(first_line)
            lifeline.flush()
            self._process.wait()
        self.status = self._process.wait()
        with contextlib.suppress(OSError), theirs:
            theirs.shutdown(socket.SHUT_WR)  # This ends the events even if a fork holds a copy.
        events.join()
        output.join(0.5)  # A grandchild may hold the pipe open.
        if self._freeze_watch:
            self._on_loop(self._freeze_watch.cancel)
        self._on_loop(self.exited.set)

    def _relay_output(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as pipe:
            while line := pipe.readline(_LONGEST_LINE):
                self._watcher.on_output(line.decode(errors="replace").removesuffix("\n"))

    def _relay_events(self, ours: socket.socket) -> None:
        with ours, ours.makefile("rb") as lines:
            for line in lines:
                self._room.acquire()
                self._on_loop(self._on_event, line)

    def _on_loop(self, function: Callable[..., object], *args: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(function, *args)

    def _on_event(self, line: bytes) -> None:
        self._room.release()
        with contextlib.suppress(json.JSONDecodeError):  # It was killed in the middle of the line.
            self.hear(from_line(line, Event))
