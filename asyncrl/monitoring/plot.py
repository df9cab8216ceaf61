"""Learning curves and throughput: a line for each run, or a median for those of one config."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from asyncrl.config.tables import suggest
from asyncrl.errors import ConfigError
from asyncrl.log import one_line
from asyncrl.monitoring.records import Line
from asyncrl.nests.nest import Array

_LABELS = {"env_steps": "steps", "mean_return": "mean return", "steps_per_second": "steps a second"}
_MOST_POINTS = 500
_MOST_NAMES = 3


class Run(NamedTuple):
    folder: Path
    lines: list[Line]
    table: dict[str, Any] | None
    """Its config, if it has one."""


class Band(NamedTuple):
    x: Array
    median: Array
    lowest: Array
    highest: Array


def plot(runs: Sequence[Run], out: Path, metric: str) -> None:
    known = {name for run in runs for line in run.lines for name in line}
    if metric not in known:
        raise ConfigError(f"no run has the metric {metric!r}; {suggest(metric, sorted(known))}")
    groups = grouped(runs)
    names_differ = len({run.folder.resolve().name for run in runs}) == len(runs)
    panels = [("env_steps", metric), ("seconds", metric), ("seconds", "steps_per_second")]
    with matplotlib.rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):
        figure = Figure(figsize=(12, 3.4), layout="constrained")
        for axes, (x, y) in zip(figure.subplots(1, 3), panels, strict=True):
            for index, group in enumerate(groups):
                _draw(axes, [curve_of(run.lines, x, y) for run in group], "-", f"C{index}")
                evaluations = [curve_of(run.lines, x, f"eval_{y}") for run in group]
                _draw(axes, evaluations, "o:", f"C{index}")
            axes.set(xlabel=_LABELS.get(x, x), ylabel=one_line(_LABELS.get(y, y)))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_ylim(bottom=0)
        keys = [Line2D([], [], color=f"C{index}") for index in range(len(groups))]
        axes.legend(keys, [one_line(_name_of(group, names_differ)) for group in groups])
        try:
            figure.savefig(out, dpi=110)
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot write {out}: {error}") from None


def grouped(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the runs whose configs differ only in the seed."""

    def are_alike(one: Run, other: Run) -> bool:
        if one.table is None or other.table is None:
            return False
        return one.table | {"seed": 0} == other.table | {"seed": 0}

    groups: list[list[Run]] = []
    for run in runs:
        if group := next((group for group in groups if are_alike(group[0], run)), None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def curve_of(lines: list[Line], x: str, y: str) -> Array:
    """The points of a curve, as (points, 2).

    An evaluation stands once, at the step of the weights that it judged, or at that step's time.
    """
    having = [line for line in lines if isinstance(line.get(y), int | float)]
    if not y.startswith("eval_") or not all("eval_env_steps" in line for line in having):
        return np.array([(line[x], line[y]) for line in having], float).reshape(-1, 2)
    by_step = {line["eval_env_steps"]: line[y] for line in having}
    points = np.array(list(by_step.items()), float).reshape(-1, 2)
    if x != "env_steps":
        course = np.array([(0, 0), *((line["env_steps"], line[x]) for line in lines)], float)
        points[:, 0] = np.interp(points[:, 0], *course.T)
    return points


def band_of(curves: list[Array]) -> Band:
    """The median and the range, from where all curves have begun.

    An ended curve keeps its last value.
    """
    start = max(curve[0, 0] for curve in curves)
    end = max(curve[-1, 0] for curve in curves)
    x = np.linspace(start, end, min(max(map(len, curves)), _MOST_POINTS))
    values = np.array([np.interp(x, *curve.T) for curve in curves])
    return Band(x, np.median(values, 0), values.min(0), values.max(0))


def _draw(axes: Axes, curves: list[Array], style: str, colour: str) -> None:
    curves = [curve for curve in curves if len(curve)]
    if len(curves) == 1:
        axes.plot(*curves[0].T, style, color=colour, markersize=4)
    elif curves:
        band = band_of(curves)
        axes.plot(band.x, band.median, style, color=colour, markersize=4)
        axes.fill_between(band.x, band.lowest, band.highest, color=colour, alpha=0.2, linewidth=0)


def _name_of(group: list[Run], names_differ: bool) -> str:
    names = [run.folder.resolve().name if names_differ else str(run.folder) for run in group]
    if len(names) > _MOST_NAMES:
        return f"median of {names[0]} and {len(names) - 1} more"
    return names[0] if len(names) == 1 else f"median of {', '.join(names)}"
