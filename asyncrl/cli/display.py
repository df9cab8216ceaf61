"""What a person sees of a run: a live panel on a terminal, and plain logs elsewhere."""

import copy
import logging
import time
from collections.abc import Callable
from pathlib import Path

from rich.console import Console, ConsoleRenderable
from rich.control import Control
from rich.live import Live
from rich.segment import Segment, SegmentLines, Segments
from rich.text import Text

from asyncrl.config.schema import Config
from asyncrl.log import log, printable
from asyncrl.monitoring.panel import Panel
from asyncrl.monitoring.records import Line
from asyncrl.run.launch.launcher import Watcher
from asyncrl.run.logs import log_to_stderr, logs_are_json
from asyncrl.run.roles.records import Diagnosed, Event, Measured, Serving

_LOG_SECONDS = 5.0
_ERASE_BELOW = "\x1b[K\x1b[C\x1b[J\r"
"""It erases the rest from the second column. From a screen's very corner, tmux would scroll."""


class LivePanel(Live):
    """Between two drawings, the cursor rests at the panel's top, and each erases all below it.

    rich would count lines up from the bottom. A terminal that is made narrower breaks those lines,
    and the panel's top would then be left behind.
    """

    def process_renderables(self, renderables: list[ConsoleRenderable]) -> list[ConsoleRenderable]:
        console = self.console
        lines = console.render_lines(self.renderable, pad=False)[: console.height - 1]
        drawn = [Segments([Segment(_ERASE_BELOW, control=[])]), *renderables]
        if not self.is_started:  # This is the last drawing, which stays.
            return [*drawn, SegmentLines(lines, new_lines=True)]
        return [*drawn, SegmentLines(lines, new_lines=True), Control.move(y=-len(lines))]


class Display(Watcher, logging.Handler):
    """A context in which logs and the children's output appear above the live panel."""

    def __init__(self, config: Config, on_serving: Callable[[str], None] | None = None) -> None:
        """`on_serving` gets the server's address."""
        logging.Handler.__init__(self)
        self._on_serving = on_serving
        self._panel = Panel(config.stop, config.env.metrics)
        self._console = Console(stderr=True)
        self._live: Live | None = None
        self._folder = ""
        self._next_log = 0.0

    def __enter__(self) -> "Display":
        terminal = self._console.file.isatty() and not self._console.is_dumb_terminal
        if terminal and not logs_are_json():
            self._live = LivePanel(console=self._console, auto_refresh=False, redirect_stdout=False)
            self._live.start()
            self._console.show_cursor()  # for a debugger's prompt, and the shell after Ctrl-Z
        log_to_stderr(handler=self)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
        log_to_stderr()

    def on_folder(self, folder: Path) -> None:
        self._folder = str(folder)  # It is shown once all is well, so that an error stands alone.

    def on_event(self, event: Event) -> None:
        if isinstance(event, Serving):
            log.info("serving", run=self._folder, address=event.address)
            if self._on_serving:
                self._on_serving(event.address)
        elif isinstance(event, Measured):
            self._show(event.line)
        elif isinstance(event, Diagnosed):
            self._panel.bottleneck = event.bottleneck
            self._redraw()

    def on_output(self, line: str) -> None:
        if self._live:
            self._console.print(Text(printable(line)), soft_wrap=True)
        else:
            super().on_output(printable(line))

    def emit(self, record: logging.LogRecord) -> None:
        self.on_output(self.format(record))

    def _redraw(self) -> None:
        """Draw a copy of the panel, since other threads redraw it whenever they print."""
        if self._live:
            self._live.update(copy.deepcopy(self._panel), refresh=True)

    def _show(self, line: Line) -> None:
        if self._live:
            self._panel.add(line)
            self._redraw()
        elif "eval_episodes" in line or time.monotonic() >= self._next_log:
            self._next_log = time.monotonic() + _LOG_SECONDS
            log.info("progress", figures={name: _rounded(value) for name, value in line.items()})


def _rounded(value: object) -> object:
    return float(f"{value:.4g}") if isinstance(value, float) else value
