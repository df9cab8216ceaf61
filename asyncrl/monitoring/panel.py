"""A run and a server as text for a terminal: the live panel, and what `asyncrl status` prints."""

import collections
import math
from collections.abc import Sequence

import msgspec
import numpy as np
from rich.console import Console, ConsoleOptions, Group, RenderResult
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from asyncrl.config.schema import StopTable
from asyncrl.log import one_line
from asyncrl.monitoring.records import Figures, KeyRates, Line, Status

_LABEL_WIDTH = 9
_WIDEST = 100
_RATE_LINES = 20
_MOST_POINTS = 1000
_MAIN_FIGURES = "entropy", "kl", "loss", "explained_variance"
_FIGURE_LINES = 2
_BARS = {False: ("━", "─"), True: ("#", "-")}
_LEVELS = {False: "▁▂▃▄▅▆▇█", True: "_.-=+*#@"}
"""`_BARS` and `_LEVELS` are keyed by whether the terminal has only ASCII."""


class Panel:
    def __init__(self, stop: StopTable, env_metrics: Sequence[str] = ()) -> None:
        self.bottleneck = ""
        self._first_names = *env_metrics, *_MAIN_FIGURES
        self._figures: dict[str, float] = {}
        """The last value of each of the agent's own figures."""
        self._stop = stop
        self._recent: collections.deque[Figures] = collections.deque(maxlen=_RATE_LINES)
        self._curve: list[tuple[int, float]] = []
        self._evaluation: Line = {}

    def add(self, line: Line) -> None:
        figures = msgspec.convert(line, Figures)
        if self._recent and figures.env_steps < self._recent[-1].env_steps:  # It has restarted.
            self._recent.clear()
            self._curve = [point for point in self._curve if point[0] <= figures.env_steps]
        self._recent.append(figures)
        if figures.mean_return is not None and math.isfinite(figures.mean_return):
            self._curve.append((figures.env_steps, figures.mean_return))
        if len(self._curve) > _MOST_POINTS:
            self._curve = self._curve[::2]
        if "eval_episodes" in line:
            self._evaluation = line
        for name, value in line.items():
            is_own = name not in Figures.__struct_fields__ and not name.startswith("eval_")
            if is_own and isinstance(value, int | float):
                self._figures[name] = value

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if not self._recent:
            return
        room = min(options.max_width, _WIDEST) - _LABEL_WIDTH
        rows = {
            "done": self._progress(room, options.ascii_only),
            "return": self._returns(room, options.ascii_only),
            "rates": self._rates(),
            "eval": self._last_evaluation(),
        }
        yield Text(describe(self._recent[-1]), no_wrap=True, overflow="crop")
        figures = zip(["agent", ""], self._figure_lines(room), strict=False)
        for label, text in [*rows.items(), *figures]:
            if text:
                yield Text.assemble(_label(label), text, no_wrap=True, overflow="crop")
        if self.bottleneck:
            yield Text(one_line(self.bottleneck), style="dim")

    def _progress(self, room: int, ascii_only: bool) -> str:
        """A progress bar, towards `stop.seconds` or `stop.env_steps`, whichever will come first."""
        stop, now = self._stop, self._recent[-1]
        ends = []
        if stop.seconds:
            ends.append((stop.seconds - now.seconds, now.seconds / stop.seconds))
        if stop.env_steps:
            rate = self._rate("env_steps")
            left = (stop.env_steps - now.env_steps) / rate if rate else math.inf
            ends.append((left, now.env_steps / stop.env_steps))
        if not ends:
            return ""
        left, share = min(ends)
        share = min(share, 1.0)
        words = f" {math.floor(100 * share):3}%"
        if left < math.inf and share < 1:
            may_end_sooner = stop.mean_return is not None or stop.eval_return is not None
            words += f"  {'at most ' * may_end_sooner}{_duration(left)} left"
        full, empty = _BARS[ascii_only]
        width = max(0, room - len(" 100%  at most 00:00:00 left"))
        return (full * math.floor(share * width)).ljust(width, empty) + words

    def _returns(self, room: int, ascii_only: bool) -> str:
        if not self._curve:
            return ""
        steps, returns = np.array(self._curve).T
        low = returns.min()
        high = returns.max()
        words = f"  {low:.4g} to {high:.4g}"
        if self._stop.mean_return is not None:
            words += f", goal {self._stop.mean_return:g}"
        width = max(0, min(room - len(words), len(steps)))
        heights = np.interp(np.linspace(steps[0], steps[-1], width), steps, returns)
        levels = _LEVELS[ascii_only]
        indices = ((heights - low) / (high - low or 1) * (len(levels) - 1)).round()
        return "".join(levels[int(index)] for index in indices) + words

    def _figure_lines(self, room: int) -> list[str]:
        """As many of the agent's figures as fit, the main ones first. A key may end a name."""

        def rank(name: str) -> int:
            firsts = enumerate(self._first_names)
            return next(
                (n for n, one in firsts if f"{name}_".startswith(f"{one}_")), len(self._first_names)
            )

        lines: list[str] = []
        for name in sorted(self._figures, key=rank):
            value = self._figures[name]
            text = f"{one_line(name)} {_rounded(value)}"
            if lines and len(f"{lines[-1]}  {text}") <= room:
                lines[-1] += f"  {text}"
            else:
                lines.append(text)
        return lines[:_FIGURE_LINES]

    def _rates(self) -> str:
        rates = ((self._rate(name), name) for name in ("env_steps", "episodes", "updates"))
        return "  ".join(f"{_rounded(rate)} {name.removeprefix('env_')}/s" for rate, name in rates)

    def _rate(self, name: str) -> float:
        first, last = self._recent[0], self._recent[-1]
        seconds = last.seconds - first.seconds
        return (getattr(last, name) - getattr(first, name)) / seconds if seconds > 0 else 0.0

    def _last_evaluation(self) -> str:
        line = self._evaluation
        if not line:
            return ""
        when = f"version {line['eval_version']}, at {line['eval_env_steps']:,} steps"
        if line["eval_mean_return"] is None:
            return f"no return, {when}"
        return (
            f"{line['eval_mean_return']:.4g} (sd {line['eval_std_return']:.3g}) "
            f"in {line['eval_episodes']} episodes, {when}"
        )


def _label(name: str) -> Text:
    return Text(name.ljust(_LABEL_WIDTH), style="bold")


def _rounded(rate: float) -> str:
    return f"{rate:,.0f}" if abs(rate) >= 100 else f"{rate:.3g}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


_KEY_COLUMNS = "key", "version", "calls/s", "batches/s", "batch", "max", "forward ms", "latency ms"


def describe(figures: Figures) -> str:
    mean = "-" if figures.mean_return is None else f"{figures.mean_return:.4g}"
    return (
        f"{figures.seconds:.1f} s  return {mean}  {figures.env_steps:,} steps "
        f"({figures.steps_per_second:,.0f}/s)  {figures.episodes:,} episodes  "
        f"version {figures.version}"
    )


def render(status: Status) -> Group:
    lines = [f"{status.address}  {status.clients} clients"]
    if status.progress:
        lag = "" if status.lag is None else f"  lag {status.lag:.1f} versions"
        lines += [describe(status.progress), f"{status.workers} workers{lag}"]
    for name, queue in status.queues.items():
        lines.append(f"queue {name}: {queue.size:,} of {queue.capacity:,}")
    for name, replay in status.replays.items():
        lines.append(f"replay {name}: {replay.size:,} of {replay.capacity:,}")
    for name, key in status.keys.items():
        if key.max_past_bytes:
            sizes = f"{decimal(key.past_bytes)} of {decimal(key.max_past_bytes)}"
            lines.append(f"pasts of {name}: {key.pasts:,}, in {sizes}")
    for name, jobs in status.jobs.items():
        lines.append(f"jobs {name}: {jobs.waiting:,} waiting, {jobs.leased:,} leased")
    shares = (f"{part} {share:.0%}" for part, share in status.busy.items())
    lines.append(f"busy: {', '.join(shares)}")
    lines += [text for text in status.stalls if text not in status.bottleneck]

    table = Table(*_KEY_COLUMNS, box=None, pad_edge=False)
    for name, key in status.keys.items():
        table.add_row(_one_line(name), *_cells(key))
    return Group(*map(_one_line, lines), table, _one_line(status.bottleneck))


def _cells(key: KeyRates) -> list[str]:
    counts = (
        key.version,
        key.calls_per_second,
        key.batches_per_second,
        key.mean_batch,
        key.max_batch,
    )
    times = key.forward_ms, key.latency_ms
    return [f"{count:,.0f}" for count in counts] + [f"{time:,.2f}" for time in times]


def _one_line(text: str) -> Text:
    return Text(one_line(text))
