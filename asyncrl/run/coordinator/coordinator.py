"""The run's bookkeeping, beside its server: who has joined, what they did, and when to stop."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from asyncrl.agent import names
from asyncrl.agent.metrics import Means
from asyncrl.checkpoints.ledger import Ledger
from asyncrl.client.client import Client
from asyncrl.concurrency import clock
from asyncrl.concurrency.tasks import first_of
from asyncrl.config.agents import load_agent
from asyncrl.config.loading import table_of
from asyncrl.config.schema import Config, StopTable
from asyncrl.errors import CheckpointError
from asyncrl.log import log
from asyncrl.monitoring.tensorboard import EventsFile
from asyncrl.protocol.messages import Op
from asyncrl.run.coordinator.judging import Judge
from asyncrl.run.coordinator.load import Load
from asyncrl.run.coordinator.progress import Progress
from asyncrl.run.evaluation import version_of
from asyncrl.run.folder import SUMMARY, MetricsFile, write_summary
from asyncrl.server.server import Server, services_of

_TICK_SECONDS = 0.1
_METRICS_SECONDS = 1.0
_START_SECONDS = 10.0  # after a worker joins, `stop.seconds` counts even if it makes no step
_STALL_SECONDS = 5.0  # without steps after `learn` has returned, the run is over
_LEARNER_SECONDS = 120.0  # for its last update
_LAST_EVALUATION_SECONDS = 60.0


class Coordinator:
    def __init__(
        self, server: Server, config: Config, folder: Path, show: Callable[[dict[str, Any]], None]
    ) -> None:
        self.progress = Progress()
        self._config = config
        self._folder = folder
        self._show = show
        self._services = services_of(server)
        self._metrics = Means()
        self._metrics_file = MetricsFile(folder)
        self._events_file = EventsFile(folder)
        self._load = Load(self._services.frontend.is_connected, config.env.mode)
        self._latest: dict[str, Any] = {}
        self._opened, self._stopping, self._ended = (asyncio.Event() for _ in range(3))
        self._stopped_by: str | None = None
        self._origin: float | None = None
        """The time at which `progress.seconds` would have been zero."""
        self._first_join: float | None = None
        self._last_step, self._last_checkpoint = time.monotonic(), clock.now()
        self._last_line = (0.0, 0)
        self._learner: str | None = None
        """The session of the learner that is running."""
        self._learner_token = 0
        self._learner_returned = False
        self._replaced = asyncio.Event()
        self._unpaused = asyncio.Event()
        self._unpaused.set()
        functions: dict[str, Callable[..., Any]] = {
            names.CONFIG: self._get_config,
            names.STATUS: self._status,
            names.JOIN: self._join,
            names.REPORT: self._report,
            names.AWAIT_END: self._ended.wait,
            names.LEARNER_JOIN: self._learner_join,
            names.LEARNER_REPORT: self._learner_report,
            names.LEARNER_LEAVE: self._learner_leave,
            names.AWAIT_RESUME: self._unpaused.wait,
            names.AWAIT_STOP: self._await_stop,
        }
        for name, function in functions.items():
            server.expose(name, function)

    def stop(self, cause: str) -> None:
        if self._stopped_by is None:
            self._stopped_by = cause
            self._stopping.set()

    async def run(self, client: Client) -> dict[str, Any]:
        """Let workers and the learner in. When the run has stopped, return its summary."""
        self.progress = Progress(**await client.store.get(names.PROGRESS, {}))
        self._last_line = self.progress.seconds, self.progress.env_steps
        self._actors = Ledger(self._folder, "actors", block=0)
        self._next_actor = 0
        (self._folder / SUMMARY).unlink(missing_ok=True)
        self._last_checkpoint = clock.now()
        self._check_rules()
        self._opened.set()
        keys = [name for name, key in self._services.keys.items() if key.has_weights]
        self._judge = Judge(client, self._config, self._folder, keys)
        watching = self._load.watch(self._learner_is_busy)
        await first_of(self._keep_time(client), self._keep_evaluating(), watching)
        return await self._finish(client)

    async def _keep_time(self, client: Client) -> None:
        next_line = clock.now()
        while not await _within(_TICK_SECONDS, self._stopping):
            self._check_rules()
            now = clock.now()
            if now >= next_line and self._origin is not None:
                next_line = now + _METRICS_SECONDS
                self._write_line()
            if self._checkpoint_is_due() and not self._learner_is_there():
                try:
                    await client.checkpoint(name=self._begin_checkpoint())
                except CheckpointError as error:
                    log.error("the run goes on without this checkpoint", cause=str(error))

    async def _keep_evaluating(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS / 4)
            if self._evaluation_is_due() and not self._stopped_by:
                await self._evaluate()

    def _evaluation_is_due(self) -> bool:
        every, progress = self._config.eval.every_steps, self.progress
        return every is not None and progress.env_steps // every > progress.evaluated_at // every

    async def _evaluate(self) -> None:
        steps = self.progress.env_steps
        if self._config.eval.pause:
            self._unpaused.clear()
        try:
            figures = await self._judge.evaluate() | {"env_steps": steps}
            self.progress.evaluated_at, self.progress.eval_return = steps, figures["mean_return"]
            self._write_line({f"eval_{name}": value for name, value in figures.items()})
            self._check_rules()
        finally:
            self._unpaused.set()

    async def _finish(self, client: Client) -> dict[str, Any]:
        # Workers play on, uncounted, so that the learner can finish the update that it is in.
        deadline = time.monotonic() + _LEARNER_SECONDS
        while self._learner_is_there() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        await client.checkpoint(name=self._begin_checkpoint())
        by_rule = self._stopped_by in ("env_steps", "mean_return", "seconds", "learner")
        if by_rule and self._evaluation_is_due() and self._load.read()["workers"]:
            await first_of(self._evaluate(), asyncio.sleep(_LAST_EVALUATION_SECONDS))
        self._write_line()
        summary = self.progress.figures() | {"version": self._version()}
        summary["stopped_by"] = self._stopped_by
        write_summary(self._folder, summary)
        self._ended.set()
        await asyncio.sleep(0.02)  # for the replies that tell the workers
        return summary

    async def _get_config(self) -> dict[str, Any]:
        return table_of(self._config)

    async def _status(self) -> dict[str, Any]:
        learner = "none"
        if load_agent(self._config.agent, self._config.import_paths).learn:
            learner = "running" if self._learner_is_there() else "absent"
        figures = self.progress.figures() | {"version": self._version()}
        return self._load.read() | {
            "progress": figures | {"steps_per_second": self._latest.get("steps_per_second", 0.0)},
            "lag": self._latest.get("lag"),
            "learner": "finished" if self._learner_returned else learner,
            "env_mode": self._config.env.mode,
        }

    async def _join(self, actors: int) -> int:
        """The first of `actors` unused ids."""
        await self._opened.wait()
        first = self._actors.take(after=self._next_actor - 1, count=actors)
        self._next_actor = first + actors
        self._first_join = self._first_join or time.monotonic()
        return first

    async def _report(
        self,
        session: str,
        seconds: dict[str, float],
        steps: int,
        returns: list[float],
        env_errors: int,
        metrics: Any,
        role: str = "play",
    ) -> tuple[bool, float]:
        """Returns whether the worker should pause, and the least time until its next report."""
        await self._opened.wait()
        self._load.add_worker(session, role, seconds)
        if self._stopped_by:
            return False, 0.0
        if steps or returns:
            self._last_step = time.monotonic()
            if self._origin is None:
                self._origin = self._last_step - seconds["wall"] - self.progress.seconds
            self.progress.seconds = self._last_step - self._origin
        self.progress.env_steps += steps
        self.progress.env_errors += env_errors
        self.progress.add_episodes(returns, self._config.stop)
        self._metrics.merge(metrics)
        self._check_rules()
        return not self._unpaused.is_set(), self._load.report_interval()

    async def _learner_join(self, session: str) -> int:
        await self._opened.wait()
        if self._learner not in (None, session):
            log.warning("a new learner replaces the last one")
            if not self._learner_is_there():  # Free its reserved items without the usual wait.
                self._services.frontend.reception.end_client(self._learner or "")
        self._replaced.set()
        self._replaced = asyncio.Event()
        self._learner, self._learner_returned = session, False
        self._learner_token += 1
        return self._learner_token

    async def _learner_report(
        self, token: int, updates: int, metrics: Any, final: bool
    ) -> dict[str, Any]:
        self._check_token(token)
        self.progress.updates += updates
        self._metrics.merge(metrics)
        await self._unpaused.wait()
        due = not final and self._checkpoint_is_due()
        return {
            "checkpoint": due,
            "name": self._begin_checkpoint() if due else None,
            "env_steps": self.progress.env_steps,
            "episodes": self.progress.episodes,
        }

    async def _learner_leave(self, token: int) -> None:
        self._check_token(token)
        self._learner, self._learner_returned = None, True

    async def _await_stop(self, token: int) -> None:
        self._check_token(token)
        await first_of(self._stopping.wait(), self._replaced.wait())
        self._check_token(token)

    def _check_token(self, token: int) -> None:
        if token != self._learner_token:
            raise RuntimeError("another learner has joined this run, and only one may publish")

    def _learner_is_there(self) -> bool:
        return self._learner is not None and self._services.frontend.is_connected(self._learner)

    def _learner_is_busy(self) -> bool:
        """Whether it waits for nothing from the server, apart from the end of the run."""
        if not (sessions := self._services.frontend.reception.clients.get(self._learner or "")):
            return False
        records = [record for session in sessions.values() for record in session.records.values()]
        waiting = {record.lane for record in records if not record.over}
        return waiting <= {(Op.CALL, names.AWAIT_STOP)}

    def _checkpoint_is_due(self) -> bool:
        waited = clock.now() - self._last_checkpoint
        return waited >= self._config.checkpoint.every_seconds and self._origin is not None

    def _begin_checkpoint(self) -> str | None:
        """Bring the store up to date, and return the checkpoint's name."""
        self._last_checkpoint = clock.now()
        best = not self._config.eval.every_steps and self.progress.is_best(
            self.progress.mean_return
        )
        self._save_progress()
        return "best" if best else None

    def _save_progress(self) -> None:
        self._services.store.set_all({names.PROGRESS: self.progress.saved()})

    def _check_rules(self) -> None:
        now, stop = time.monotonic(), self._config.stop
        seconds = self.progress.seconds
        if self._origin is not None:
            seconds = now - self._origin
        elif self._first_join is not None:
            seconds += now - self._first_join - _START_SECONDS
        if rule := self.progress.rule_that_holds(stop, seconds):
            if rule == "seconds" and not self._stopped_by:
                self.progress.seconds = seconds
            self.stop(rule)
        elif self._learner_returned and stop.seconds is None:
            last = max(self._last_step, self._first_join or now)
            if stop == StopTable() or now - last > _STALL_SECONDS:
                self.stop("learner")

    def _version(self) -> int:
        return version_of({name: k.live.newest.number for name, k in self._services.keys.items()})

    def _write_line(self, extra: dict[str, Any] | None = None) -> None:
        figures = self.progress.figures() | {"version": self._version()}
        now = self.progress.seconds, self.progress.env_steps
        seconds, steps = now[0] - self._last_line[0], now[1] - self._last_line[1]
        figures["steps_per_second"] = steps / seconds if seconds > 0 else 0.0
        self._last_line = now
        for name, value in self._metrics.take_means().items():
            figures[f"agent_{name}" if name in figures else name] = value
        figures |= extra or {}
        self._save_progress()
        self._latest |= figures
        self._metrics_file.write(figures)
        self._events_file.write(figures)
        self._show(figures)


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
