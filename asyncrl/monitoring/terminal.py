"""What a person sees of a run: a live line on a terminal, and plain logs elsewhere."""

import logging
import time
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from asyncrl.log import log, printable
from asyncrl.run.launch.start import Watcher
from asyncrl.run.roles.process_setup import log_to_stderr, logs_are_json

_LOG_SECONDS = 5.0


class Display(Watcher, logging.Handler):
    """A context in which logs and the children's output appear above the live line."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)
        self._console = Console(stderr=True)
        self._live: Live | None = None
        self._folder = ""
        self._next_log = 0.0

    def __enter__(self) -> "Display":
        terminal = self._console.file.isatty() and not self._console.is_dumb_terminal
        if terminal and not logs_are_json():
            self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=False)
            self._live.start()
        log_to_stderr(handler=self)
        return self

    def __exit__(self, *_: object) -> None:
        log_to_stderr()
        if self._live:
            self._live.stop()

    def event(self, name: str, value: Any) -> None:
        if name == "folder":
            self._folder = value  # It is shown once all is well, so that an error stands alone.
        elif name == "address":
            log.info("serving", run=self._folder, address=value)
        elif name == "progress" and self._live:
            self._live.update(
                Text(describe(value), no_wrap=True, overflow="ellipsis"), refresh=True
            )
        elif name == "progress" and (
            "eval_episodes" in value or time.monotonic() >= self._next_log
        ):
            self._next_log = time.monotonic() + _LOG_SECONDS
            rounded = {
                k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in value.items()
            }
            log.info("progress", figures=rounded)

    def echo(self, line: str) -> None:
        if self._live:
            self._console.print(Text(printable(line)), soft_wrap=True)
        else:
            super().echo(printable(line))

    def emit(self, record: logging.LogRecord) -> None:
        self.echo(self.format(record))


def describe(figures: dict[str, Any]) -> str:
    mean = "-" if figures["mean_return"] is None else f"{figures['mean_return']:.4g}"
    return (
        f"{figures['seconds']:.1f} s  return {mean}  {figures['env_steps']:,} steps "
        f"({figures['steps_per_second']:,.0f}/s)  {figures['episodes']:,} episodes  "
        f"version {figures['version']}"
    )
