"""Writing a run's metrics: to its folder, to TensorBoard, and to whoever watches."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, cast

import msgspec

from asyncrl import names
from asyncrl.client.client import Client
from asyncrl.concurrency.busy import TaskClock
from asyncrl.errors import ConfigError
from asyncrl.monitoring.records import Line, Load
from asyncrl.monitoring.tensorboard import EventsFile
from asyncrl.reports import Gauges, Means, Totals, WorkerSeconds
from asyncrl.run.coordinator.progress import Progress
from asyncrl.run.evaluation import version_of
from asyncrl.run.folder import MetricsFile, read_metrics
from asyncrl.server.server import Server

_LINE_SECONDS = 1.0

_SAMPLE_SECONDS = 0.03


class LineMaker:
    """Makes the lines of the metrics. Means cover the time since the line before."""

    def __init__(self, progress: Progress) -> None:
        self.means = Means()
        self.gauges: Gauges = {}
        self._progress = progress
        self.start()

    def start(self) -> None:
        self._ticks = [self._progress.figures(version=0)] * 2
        """The figures of the last two regular lines."""

    def next_line(self, version: int, is_regular: bool = True) -> Line:
        """Another line may come just after a regular one, so its rate starts one line earlier."""
        figures = self._progress.figures(version)
        if is_regular:
            self._ticks = [self._ticks[1], figures]
        seconds = figures.seconds - self._ticks[0].seconds
        steps = figures.env_steps - self._ticks[0].env_steps
        line = msgspec.structs.asdict(figures)
        line["steps_per_second"] = steps / seconds if seconds > 0 else 0.0
        for name, value in (self.means.take_means() | self.gauges).items():
            line[f"agent_{name}" if name in line else name] = value
        return line


class Metrics:
    def __init__(
        self,
        server: Server,
        client: Client,
        folder: Path,
        progress: Progress,
        show: Callable[[Line], None],
    ) -> None:
        self._lines = LineMaker(progress)
        self.latest: Line = {}
        """The latest value of each metric."""
        self._server = server
        self._client = client
        self._progress = progress
        self._folder = folder
        self._file = MetricsFile(folder)
        self._events = EventsFile(folder)
        self._show = show
        self._evaluation: Line = {}
        """The figures of the last evaluation."""

    def start(self) -> None:
        """Call it once the progress has been restored."""
        self._lines.start()
        with contextlib.suppress(ConfigError):  # A new run has no lines.
            for line in read_metrics(self._folder):
                is_kept = cast(int, line["env_steps"]) <= self._progress.env_steps
                if is_kept and "eval_episodes" in line:
                    self._evaluation = {k: v for k, v in line.items() if k.startswith("eval_")}

    def add(self, totals: Totals) -> None:
        self._lines.means.merge(totals)

    def set_gauges(self, gauges: Gauges) -> None:
        self._lines.gauges |= gauges

    def version(self) -> int:
        return version_of(self._server.versions())

    async def keep_writing(self, first_step: asyncio.Event) -> NoReturn:
        await first_step.wait()
        while True:
            await self.write()
            await asyncio.sleep(_LINE_SECONDS)

    async def write(self, evaluation: Line | None = None) -> None:
        self._evaluation = evaluation or self._evaluation
        line = self._lines.next_line(self.version(), is_regular=not evaluation) | (evaluation or {})
        self._events.write(line)
        await self._record(line)

    async def write_last(self) -> None:
        """Write the last line. It repeats the last evaluation, so that it has the whole outcome."""
        line = self._lines.next_line(self.version(), is_regular=False)
        self._events.write(line)
        await self._record(line | self._evaluation)

    async def _record(self, line: Line) -> None:
        self.latest |= line
        self._file.write(line)
        self._show(line)
        await self._client.store.set(names.PROGRESS, self._progress.saved())


class LoadSampler:
    """Samples how busy the server's tasks and the learner are.

    A busy learner cannot report that.
    """

    def __init__(self) -> None:
        self._server_tasks = TaskClock()
        self._samples = self._busy_samples = 0

    async def keep_sampling(self, learner_is_busy: Callable[[], bool]) -> NoReturn:
        with self._server_tasks:
            while True:
                await asyncio.sleep(_SAMPLE_SECONDS)
                self._samples += 1
                if learner_is_busy():
                    self._busy_samples += 1

    def load(self, roles: dict[str, WorkerSeconds]) -> Load:
        return Load(
            roles=roles,
            server_tasks=self._server_tasks.seconds,
            learner_samples=self._samples,
            learner_busy=self._busy_samples,
        )
