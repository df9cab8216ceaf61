"""The live panel's text."""

import io

import pytest
from rich.console import Console
from rich.text import Text

from asyncrl.cli.display import LivePanel
from asyncrl.config.schema import StopTable
from asyncrl.monitoring.panel import Panel


def line_at(second):
    """A thousand steps a second, and a return that grows by one."""
    counts = {"env_steps": 1000 * second, "episodes": 20 * second, "updates": second // 2}
    others = {"steps_per_second": 1000.0, "env_errors": 0, "version": 3}
    return counts | others | {"seconds": float(second), "mean_return": float(second)}


def shown(stop, seconds, columns=80, encoding="utf-8", **last):
    panel = Panel(stop)
    for second in range(1, seconds):
        panel.add(line_at(second))
    panel.add(line_at(seconds) | last)
    panel.bottleneck = "The model '[red]a\nb' is the bottleneck."
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    Console(file=file, width=columns).print(panel)
    file.seek(0)
    return {text.split()[0]: text.rstrip() for text in file}


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [
        (StopTable(env_steps=100_000), "  25%  1:15 left"),
        (StopTable(env_steps=100_000, seconds=50), "  50%  0:25 left"),
        (StopTable(env_steps=10_000_000, mean_return=9), "   0%  at most 2:46:15 left"),
        (StopTable(env_steps=20_000), "━ 100%"),
    ],
)
def test_the_time_left_is_that_of_the_first_rule(stop, wanted):
    assert shown(stop, 25)["done"].endswith(wanted)


def test_it_has_the_curve_the_rates_the_evaluation_and_the_bottleneck():
    evaluation = {"mean_return": 7.5, "std_return": 0.25, "episodes": 16, "version": 2}
    last = {f"eval_{name}": value for name, value in (evaluation | {"env_steps": 7000}).items()}
    rows = shown(StopTable(), 8, **last)
    assert "done" not in rows
    assert rows["return"] == "return   ▁▂▃▄▅▆▇█  1 to 8"
    assert rows["rates"] == "rates    1,000 steps/s  20 episodes/s  0.571 updates/s"
    assert rows["eval"] == "eval     7.5 (sd 0.25) in 16 episodes, version 2, at 7,000 steps"
    assert rows["The"] == r"The model '[red]a\nb' is the bottleneck."


@pytest.mark.parametrize("columns", [20, 80, 200])
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_long_run_fits_any_terminal(columns, encoding):
    rows = shown(StopTable(seconds=9000), 3000, columns, encoding, mean_return=float("nan"))
    assert {"done", "return", "rates"} <= rows.keys()
    assert columns == 20 or (rows["done"].endswith("left") and rows["return"].endswith("to 2999"))


def test_the_agents_main_figures_come_first():
    figures = {f"other_{n}": 1.0 for n in range(30)} | {"kl_left": 0.0123, "entropy": -0.5}
    assert shown(StopTable(), 3, **figures)["agent"].startswith(
        "agent    entropy -0.5  kl_left 0.0123  other_0 1"
    )


def test_a_drawing_erases_from_the_panels_top_whatever_the_width_has_become():
    """After it, the cursor is back at the top. So the next need not count the broken lines."""
    console = Console(file=io.StringIO(), force_terminal=True, width=20, height=10, _environ={})
    with LivePanel(Text("one\ntwo"), console=console, auto_refresh=False) as live:
        console.file.seek(0), console.file.truncate()
        console.print("a log")
        assert console.file.getvalue() == "\x1b[K\x1b[C\x1b[J\ra log\none\ntwo\n\x1b[2A"
        live.update(Text("last"))
    assert "\x1b[J\rlast\n" in console.file.getvalue()
    assert console.file.getvalue().count("A") == 1
