"""The command line."""

import importlib.metadata
import logging
import sys
from typing import Annotated

import typer

from asyncrl.cli import inspecting, running
from asyncrl.errors import (
    ConfigError,
    Error,
    RequestError,
    explain_missing_torch,
    misuses_coroutine,
    trace_of,
)
from asyncrl.log import one_entry
from asyncrl.output import unblock_output
from asyncrl.process import explain_unawaited_calls, tune_process
from asyncrl.run.logs import log_to_stderr, logs_are_json

_RUNNING = "train", "serve", "rollout", "learn"
"""The commands whose output never blocks. The others wait for it, and fail without it."""

app = typer.Typer(
    help="Reinforcement learning with thousands of async episodes on batched models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(running.app)
app.add_typer(inspecting.app)


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print it.")] = False,
) -> None:
    if version:
        print(f"asyncrl {importlib.metadata.version('asyncrl')}")
        raise typer.Exit
    if context.invoked_subcommand in _RUNNING:
        unblock_output()
    log_to_stderr()
    explain_unawaited_calls()


def main() -> None:
    """Exit with 0 when done, 1 on failure, 2 on bad usage or config, and 130 when interrupted."""
    tune_process()
    try:
        app()
    except Exception as raised:
        error = explain_missing_torch(raised, "this command")
        lacks_await = isinstance(error, RequestError) and misuses_coroutine(error)
        speaks_for_itself = isinstance(error, Error) and not lacks_await
        text = f"error: {error}" if speaks_for_itself else trace_of(raised)
        if logs_are_json():
            logging.getLogger("asyncrl").error(text)
        else:
            print(one_entry(text), file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
