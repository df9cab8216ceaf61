"""The commands that look at runs, and those that print something to start from."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import typer
from rich.console import Console

from asyncrl.cli.display import LivePanel
from asyncrl.cli.options import Best, Json, Run, SecretFile, Sets, Timeout
from asyncrl.cli.signals import run_until_interrupted
from asyncrl.client.client import Client
from asyncrl.config.agents import hook_of
from asyncrl.config.ineffective import warn_of_ineffective
from asyncrl.config.loading import parse_overrides, shipped_configs
from asyncrl.config.tables import suggest
from asyncrl.errors import ConfigError
from asyncrl.log import log, one_line
from asyncrl.monitoring.comparing import as_text, compared, grouped
from asyncrl.monitoring.panel import describe, render
from asyncrl.monitoring.records import Figures
from asyncrl.monitoring.status import statuses
from asyncrl.run.evaluation import evaluate, sum_up
from asyncrl.run.export import export_policy
from asyncrl.run.folder import (
    address_of,
    read_ended,
    read_metrics,
    stored_table,
    to_json,
    trained,
)
from asyncrl.run.roles.agent_servers import serving_trained
from asyncrl.run.roles.seeding import prepare_process
from asyncrl.run.video import check_video, record
from asyncrl.transport.addresses import DEFAULT_ADDRESS, parse_address
from asyncrl.transport.secret import new_secret

T = TypeVar("T")

app = typer.Typer()


@app.command("eval")
def evaluate_run(
    run: Run,
    sets: Sets = None,
    episodes: Annotated[int, typer.Option(metavar="N", min=1, help="How many to play.")] = 100,
    best: Best = False,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record an episode, as .gif or .mp4.")
    ] = None,
    instances: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For tsp: play these, from .npy or TSPLIB.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Play a run's policy, and print its mean return."""

    async def work() -> None:
        overrides = parse_overrides(sets or [])
        config, checkpoint = trained(run, overrides, best)
        warn_of_ineffective(config, "eval", only=overrides)
        if video:
            check_video(config, video.expanduser())
        play_file = hook_of(config, "evaluate_instances", "eval --instances") if instances else None
        solutions = {}
        async with serving_trained(config, checkpoint) as server, Client(server) as client:
            if video:
                await record(client, config, video.expanduser())
            if play_file and instances:
                played, solutions = await play_file(client, config, instances.expanduser())
                evaluation = sum_up(played, checkpoint.versions)
            else:
                evaluation = await evaluate(client, config, checkpoint.versions, episodes)
        figures = evaluation.line()
        lines = (
            f"{name}: {round(v, 4) if isinstance(v, float) else v}" for name, v in figures.items()
        )
        print(to_json(figures | solutions) if as_json else "\n".join(map(one_line, lines)))

    run_until_interrupted(work)


@app.command()
def export(
    run: Run,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write it.")],
    sets: Sets = None,
    best: Best = False,
    key: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose policy, of several.")
    ] = None,
) -> None:
    """Write a run's greedy policy, or selfplay's network, as ONNX."""
    export_policy(*trained(run, parse_overrides(sets or []), best), out.expanduser(), key)
    print(one_line(str(out)))


@app.command()
def status(
    target: Annotated[str, typer.Argument(metavar="[RUN or ADDRESS]")] = DEFAULT_ADDRESS,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date.")] = False,
    as_json: Json = False,
    secret_file: SecretFile = None,
    timeout: Timeout = 5.0,
) -> None:
    """Show what a server is doing, and what holds it back."""
    address, needs_secret = target, True
    if (folder := Path(target).expanduser()).is_dir() or ":" not in target:
        if not (found := address_of(folder)):
            last = read_metrics(folder)[-1]
            if as_json:
                print(json.dumps({"running": False, "progress": last}))
            else:
                print(f"Not running: {describe(msgspec.convert(last, Figures))}")
            return
        address, needs_secret = found.address, found.secret
        if parse_address(address).in_process:
            raise ConfigError(f"{folder} runs with --serial, and has no socket; use --metrics")

    async def work() -> None:
        console = Console()
        redraws = watch and console.is_terminal and not as_json
        async with Client(address, timeout, None if needs_secret else "") as client:
            with LivePanel(console=console) if redraws else contextlib.nullcontext() as live:
                async for current in statuses(client):
                    if as_json:
                        print(
                            json.dumps({"running": True} | msgspec.to_builtins(current)), flush=True
                        )
                    elif live:
                        live.update(render(current))
                    else:
                        console.print(render(current), soft_wrap=True)
                    if not watch:
                        return

    run_until_interrupted(work)


@app.command()
def plot(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="PNG, SVG or PDF.")] = Path("plot.png"),
    metric: Annotated[str, typer.Option(metavar="NAME", help="What to draw.")] = "mean_return",
) -> None:
    """Draw the learning curves and throughput of runs, side by side."""
    from asyncrl.monitoring import plot as plotting  # matplotlib is slow to import.

    wanted = plotting.names_for(metric)
    curves, _ = _read_each(runs, lambda run: plotting.curves_of(read_metrics(run, wanted), metric))
    folders = list(curves)
    if not any(
        len(one["env_steps", y]) for one in curves.values() for y in (metric, f"eval_{metric}")
    ):
        known = sorted({name for line in read_metrics(folders[0]) for name in line} - {metric})
        raise ConfigError(f"no run has the metric {metric!r}; {suggest(metric, known)}")
    groups = grouped({run: stored_table(run) for run in folders})
    plotting.plot(groups, curves, out.expanduser(), metric)
    print(one_line(str(out)))


@app.command()
def compare(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...")], as_json: Json = False
) -> None:
    """Print a table of runs, grouped over their seeds, with the best group first."""
    ended, left_out = _read_each(runs, read_ended)
    groups = grouped({run: table for run, (table, _) in ended.items()})
    rows = compared(groups, {run: summary for run, (_, summary) in ended.items()})
    print(to_json({"groups": rows, "left_out": left_out}) if as_json else as_text(rows))


def _read_each(runs: list[Path], read: Callable[[Path], T]) -> tuple[dict[Path, T], dict[str, str]]:
    """What is read of each run, and the cause for each that is left out."""
    found, left_out = {}, {}
    # A run that is named twice would count as two seeds.
    for run in {run.expanduser().resolve(): run.expanduser() for run in runs}.values():
        try:
            found[run] = read(run)
        except ConfigError as error:
            left_out[str(run)] = str(error)
    if not found:
        raise ConfigError(one_line("; ".join(left_out.values())))
    for cause in left_out.values():
        log.warning("a folder is left out", cause=cause)
    return found, left_out


@app.command()
def configs(name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the shipped configs, or print one to start from."""
    texts = {key: path.read_text(encoding="utf-8") for key, path in shipped_configs().items()}
    if name is None:
        for key, text in texts.items():
            print(f"{key:21}{text.splitlines()[0].lstrip('# ')}")
    elif name in texts:
        print(texts[name], end="")
    else:
        raise ConfigError(f"no shipped config {name!r}; {suggest(name, texts)}")


@app.command()
def secret() -> None:
    """Print a new secret, for ASYNCRL_SECRET or --secret-file."""
    print(new_secret())


@app.command()
def rate(
    run: Run,
    sets: Sets = None,
    games: Annotated[int, typer.Option(metavar="N", min=2, help="For each pair that meets.")] = 64,
    as_json: Json = False,
) -> None:
    """Play a run's champions or past versions against each other, and print their Elo."""

    async def work() -> None:
        config, checkpoint = trained(run, parse_overrides(sets or []), best=False)
        rate_champions = hook_of(config, "rate_champions", "rate")
        prepare_process(config, config.server.threads)
        ratings = await rate_champions(config, checkpoint, games)
        if as_json:
            print(to_json({"ratings": ratings}))
            return
        print(f"{'version':>8}{'elo':>8}{'games':>8}")
        for rating in ratings:
            print(f"{rating['version']:>8}{round(rating['elo']):>8}{rating['games']:>8}")

    run_until_interrupted(work)


@app.command()
def play(
    run: Run,
    sets: Sets = None,
    second: Annotated[bool, typer.Option("--second", help="Let the run begin.")] = False,
    best: Best = False,
) -> None:
    """Play a game against a self-play run, in the terminal."""
    config, checkpoint = trained(run, parse_overrides(sets or []), best)
    play_with_person = hook_of(config, "play_with_person", "play")
    prepare_process(config, config.server.threads)
    play_with_person(config, checkpoint, int(second))
