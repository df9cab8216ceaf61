"""Starting, watching and ending a run's processes."""

import abc
import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any, Self

from asyncrl.config.loading import table_of
from asyncrl.config.schema import Config
from asyncrl.errors import ConfigError, Error, RunError
from asyncrl.log import log
from asyncrl.run.roles.hosting import Emit

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_GRACE_SECONDS = 2.0
_STRIKES = 9  # a failure of its own counts three, and a kill one
_FORGIVEN_SECONDS = 30.0


def job_for(name: str, config: Config, **job: Any) -> dict[str, Any]:
    """What a child is told. It goes through a pipe, so a secret in it shows in no process list."""
    run_dir = str(config.run_dir) if config.run_dir else None
    return job | {"name": name, "config": table_of(config), "run_dir": run_dir}


class Process(abc.ABC):
    """A process that cannot outlive this one. Leaving the context ends it."""

    def __init__(self, name: str, emit: Emit) -> None:
        self.name = name
        self.events: dict[str, Any] = {}
        self.exited = asyncio.Event()
        self.status = 0
        """Once it has ended: its exit status, or minus the signal that killed it."""
        self._emit = emit
        self._noted = asyncio.Event()

    @abc.abstractmethod
    def signal(self, number: int) -> None: ...

    def note(self, name: str, value: Any) -> None:
        self.events[name] = value
        self._noted.set()
        self._emit(name, value)

    async def event(self, name: str) -> Any:
        while name not in self.events:
            self._noted.clear()
            await self._noted.wait()
        return self.events[name]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.signal(signal.SIGKILL)
        await self.exited.wait()

    async def stop(self) -> None:
        """Let it close its environments, for a moment."""
        self.signal(signal.SIGTERM)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                await self.exited.wait()

    async def wait(self) -> None:
        """Raises the cause unless it ended well."""
        await self.exited.wait()
        status, text = self.status, self.events.get("error")
        if status == 2 and text:
            raise ConfigError(text)
        if text:
            raise RunError(f"{self.name} failed: " + ("\n" if "\n" in text else "") + text)
        if status < 0:
            raise RunError(f"{self.name} was killed by {signal.Signals(-status).name}")
        if status:
            raise RunError(f"{self.name} exited with status {status}")


class Child(Process):
    """On this machine."""

    def __init__(self, job: dict[str, Any], emit: Emit, echo: Callable[[str], None]) -> None:
        super().__init__(job["name"], emit)
        self._loop = asyncio.get_running_loop()
        job = job | {"sys_path": [os.path.abspath(path) for path in sys.path]}
        reader, writer = os.pipe()
        # The child inherits this mask, so Ctrl-C cannot reach it before it ignores the signal.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "asyncrl.run.roles.child", str(writer), self.name],
                stdin=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[writer],
                env=_ONE_THREAD | os.environ if job["kind"] == "worker" else None,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(writer)
        threading.Thread(target=self._watch, args=(job, reader, echo), daemon=True).start()

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def _watch(self, job: dict[str, Any], events: int, echo: Callable[[str], None]) -> None:
        """Threads, because asyncio's subprocesses would install a child watcher in the host."""
        assert self._process.stdin is not None
        readers = [
            threading.Thread(target=self._relay, args=pair, daemon=True)
            for pair in ((self._process.stderr, echo), (os.fdopen(events, "rb"), self._on_event))
        ]
        for reader in readers:
            reader.start()
        with contextlib.suppress(OSError), self._process.stdin as lifeline:
            lifeline.write(json.dumps(job).encode() + b"\n")
            lifeline.flush()
            self._process.wait()
        self.status = self._process.wait()
        for reader in readers:
            reader.join(0.5)  # A grandchild may hold the pipe open.
        self._on_loop(self.exited.set)

    def _relay(self, pipe: IO[bytes], take: Callable[[str], None]) -> None:
        with pipe:
            for line in pipe:
                self._on_loop(take, line.decode(errors="replace").removesuffix("\n"))

    def _on_loop(self, function: Callable[..., None], *args: Any) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function, *args)

    def _on_event(self, line: str) -> None:
        with contextlib.suppress(json.JSONDecodeError):  # It was killed in the middle of the line.
            self.note(*json.loads(line))


async def keep_working(start: Callable[[], Process]) -> None:
    """Run a process until the run ends, restarting it with back-off unless it keeps dying."""
    strikes, ever_healthy = 0, False
    while True:
        started = time.monotonic()
        async with start() as worker:
            try:
                await worker.wait()
                if worker.events.get("ended"):
                    return
                death: Error = RunError(f"{worker.name} was told to stop")
            except RunError as error:
                death = error
            finally:
                await worker.stop()
        ever_healthy = ever_healthy or "healthy" in worker.events
        strikes = 0 if time.monotonic() - started > _FORGIVEN_SECONDS else strikes
        strikes += 3 if worker.status > 0 else 1
        if (worker.status > 0 and not ever_healthy) or worker.events.get("unreachable"):
            raise death
        if strikes >= _STRIKES:
            raise RunError(f"{worker.name} keeps dying. The last time, {death}")
        pause = min(0.1 * 2 ** (strikes / 2), 2.0)
        log.warning("restarting", name=worker.name, seconds=round(pause, 1), cause=str(death))
        await asyncio.sleep(pause)
