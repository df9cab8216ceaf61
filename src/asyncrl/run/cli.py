"""The command line."""

import asyncio
import importlib.metadata
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any

import typer
import uvloop

from asyncrl.adapters.checkpoint_files import Checkpoint
from asyncrl.adapters.checkpoint_folder import load_checkpoint
from asyncrl.adapters.log import log, printable
from asyncrl.adapters.tasks import first_of
from asyncrl.client.client import Client
from asyncrl.protocol.addresses import DEFAULT_ADDRESS, parse_address
from asyncrl.protocol.errors import ConfigError, Error
from asyncrl.rollout.config import Config
from asyncrl.run.display import Display, describe
from asyncrl.run.evaluation import evaluate as play_episodes
from asyncrl.run.folder import holds_run, run_config, to_json
from asyncrl.run.hosting import host_learner, serving_replica, serving_trained
from asyncrl.run.launch import run_serving, run_training, run_workers
from asyncrl.run.loading import (
    DEFAULT_CONFIG,
    check_environment,
    config_with,
    load_config,
    parse_overrides,
)
from asyncrl.run.process_setup import log_to_stderr
from asyncrl.run.worker import await_run_end, find_role, servers_config

app = typer.Typer(
    help="Reinforcement learning with thousands of async episodes on batched models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


Source = Annotated[
    str | None, typer.Argument(metavar="[CONFIG]", help="A TOML file, or a shipped config's name.")
]
Sets = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a config key.")
]
Out = Annotated[Path | None, typer.Option(metavar="RUN", help="The folder of the new run.")]
Resume = Annotated[
    Path | None,
    typer.Option(metavar="RUN", help="Go on from RUN; with CONFIG, start it if it is not there."),
]
InitFrom = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="First weights: a run, a checkpoint, .safetensors or .pt."),
]
Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", help="How long the server may be unreachable.")
]
Best = Annotated[bool, typer.Option("--best", help="Use the run's best weights, not its last.")]
Stop = asyncio.Future[str]


@app.callback(invoke_without_command=True)
def _top(version: Annotated[bool, typer.Option("--version", help="Print it.")] = False) -> None:
    if version:
        print(f"asyncrl {importlib.metadata.version('asyncrl')}")
        raise typer.Exit


@app.command()
def train(
    source: Source = None,
    sets: Sets = None,
    out: Out = None,
    resume: Resume = None,
    init_from: InitFrom = None,
) -> None:
    """Train on this machine, with a server, a learner and workers, until a [stop] rule holds."""
    config, folder = _run_to_start(source, sets, out, resume)

    async def run(stop: Stop) -> None:
        with Display(show_address=False) as display:
            summary = await run_training(config, folder, bool(resume), init_from, stop, display)
        _print_summary(summary)

    _run(run)


@app.command()
def serve(
    source: Source = None,
    sets: Sets = None,
    bind: Annotated[str, typer.Option(metavar="ADDRESS", help="Listen here.")] = DEFAULT_ADDRESS,
    out: Out = None,
    resume: Resume = None,
    init_from: InitFrom = None,
    learner: Annotated[
        bool, typer.Option(help="Start the learner, or leave it to `learn`.")
    ] = True,
    follow: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Be a replica of this server.")
    ] = None,
    trained: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Only answer calls, with RUN's last weights.")
    ] = None,
    best: Best = False,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Let in anyone who can reach the address.")
    ] = False,
    timeout: Timeout = 60.0,
) -> None:
    """Run the server and a learner process. Workers join with `asyncrl rollout`."""
    new_run = {"--out": out, "--resume": resume, "--init-from": init_from}
    if trained:
        _refuse_with("--trained", new_run | {"CONFIG": source, "--follow": follow})
    elif follow:
        _refuse_with("--follow", new_run)
    if best and not trained:
        raise ConfigError("--best goes with --trained")

    async def serve_trained(run: Path) -> None:
        config, checkpoint = _trained(run, sets, best)
        async with serving_trained(config, checkpoint, bind, insecure) as server:
            log.info("serving", address=server.address, checkpoint=str(checkpoint.path))
            await server.serve_forever()

    async def serve_replica(primary: str) -> None:
        config = await _config_to_join(source, sets, primary, timeout)
        async with serving_replica(config, primary, bind, insecure) as server:
            log.info("serving", address=server.address, following=primary)
            await first_of(await_run_end(primary, timeout), server.serve_forever())

    async def run(stop: Stop) -> None:
        if trained or follow:
            await first_of(serve_trained(trained) if trained else serve_replica(follow or ""), stop)
            return
        config, folder = _run_to_start(source, sets, out, resume)
        options: dict[str, Any] = {"address": bind, "insecure": insecure, "learner": learner}
        with Display() as display:
            summary = await run_serving(
                config, folder, bool(resume), init_from, stop, display, **options
            )
        _print_summary(summary)

    _run(run)


@app.command()
def rollout(
    source: Source = None,
    sets: Sets = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Processes; by default the config's.")
    ] = None,
    connect: Annotated[
        list[str] | None, typer.Option(metavar="ADDRESS", help="The server, then any replicas.")
    ] = None,
    role: Annotated[str, typer.Option(metavar="NAME", help="One of the agent's roles.")] = "play",
    timeout: Timeout = 60.0,
) -> None:
    """Run workers for a server, until its run ends. Without CONFIG they take the server's."""
    addresses = [str(parse_address(address)) for address in connect or [DEFAULT_ADDRESS]]

    async def work() -> None:
        config = await _config_to_join(source, sets, addresses[0], timeout)
        find_role(config, role)
        check_environment(config)
        count = workers or config.rollout.roles.get(role, config.rollout.workers) or 1
        with Display() as display:
            log.info("starting", workers=count, role=role, server=addresses[0])
            await run_workers(config, addresses, {role: count}, timeout, display)
            log.info("the run has ended")

    _run(lambda stop: first_of(work(), stop))


@app.command()
def learn(
    source: Source = None,
    sets: Sets = None,
    connect: Annotated[str, typer.Option(metavar="ADDRESS", help="The server.")] = DEFAULT_ADDRESS,
    timeout: Timeout = 60.0,
) -> None:
    """Run the learner alone, for `asyncrl serve --no-learner`."""

    async def work() -> None:
        config = await _config_to_join(source, sets, connect, timeout)
        log.info("learning", server=connect)
        await host_learner(config, connect, timeout)

    _run(lambda stop: first_of(work(), stop))


@app.command("eval")
def evaluate(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run, or one of its checkpoints.")],
    sets: Sets = None,
    episodes: Annotated[int, typer.Option(metavar="N", min=1, help="How many to play.")] = 100,
    best: Best = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Play a run's policy, and print its mean return."""

    async def play() -> None:
        config, checkpoint = _trained(run, sets, best)
        async with serving_trained(config, checkpoint) as server, Client(server) as client:
            figures = await play_episodes(client, config, checkpoint.versions, episodes)
        lines = (
            f"{name}: {round(v, 4) if isinstance(v, float) else v}" for name, v in figures.items()
        )
        print(to_json(figures) if as_json else printable("\n".join(lines)))

    _run(lambda stop: first_of(play(), stop))


def main() -> None:
    """Exit with 0 when done, 1 on failure, 2 on bad usage or config, and 130 when interrupted."""
    log_to_stderr()
    try:
        app()
    except Error as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except Exception:
        print(printable(traceback.format_exc()), file=sys.stderr)
        sys.exit(1)


def _run(command: Callable[[Stop], Awaitable[Any]]) -> None:
    """The first Ctrl-C or SIGTERM resolves `stop`, and a later Ctrl-C cancels the command."""
    signalled: list[float] = []

    async def guarded() -> None:
        loop = asyncio.get_running_loop()
        stop: Stop = loop.create_future()
        task = asyncio.ensure_future(command(stop))

        def on_signal(number: int) -> None:
            signalled.append(loop.time())
            if not stop.done():
                stop.set_result("interrupt")
            elif number == signal.SIGINT and signalled[-1] - signalled[0] > 0.2:
                task.cancel()  # Sooner is an echo: `timeout` and `make` pass on what we got too.

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, on_signal, number)
        try:
            await task
        except asyncio.CancelledError:
            if not signalled:
                raise

    uvloop.run(guarded())
    if signalled:
        raise typer.Exit(130)


def _run_to_start(
    source: str | None, sets: list[str] | None, out: Path | None, resume: Path | None
) -> tuple[Config, Path | None]:
    overrides = parse_overrides(sets or [])
    if resume is None:
        return load_config(source or DEFAULT_CONFIG, overrides), out
    resume = resume.expanduser()
    if out and out.expanduser().resolve() != resume.resolve():
        raise ConfigError("--resume goes on in its own folder; to start another, use --init-from")
    if source is None or holds_run(resume):
        return run_config(resume, overrides), resume
    return load_config(source, overrides), resume


async def _config_to_join(
    source: str | None, sets: list[str] | None, address: str, timeout: float
) -> Config:
    overrides = parse_overrides(sets or [])
    if source:
        return load_config(source, overrides)
    return config_with(await servers_config(address, timeout), overrides)


def _trained(path: Path, sets: list[str] | None, best: bool) -> tuple[Config, Checkpoint]:
    path = path.expanduser()
    run = path.absolute().parent.parent if path.absolute().parent.name == "checkpoints" else path
    config = run_config(run, parse_overrides(sets or []))
    return config, load_checkpoint(path, name="best" if best else None)


def _refuse_with(flag: str, others: dict[str, Any]) -> None:
    if given := [name for name, value in others.items() if value]:
        raise ConfigError(f"{flag} does not go with {' or '.join(given)}")


def _print_summary(summary: dict[str, Any]) -> None:
    print(f"Stopped by {summary['stopped_by']}: {describe(summary)}")
