"""The options that several commands share. Children get theirs as environment variables."""

import os
from pathlib import Path
from typing import Annotated

import typer

from asyncrl.run.logs import JSON_LOGS_VARIABLE
from asyncrl.transport.secret import FILE_VARIABLE, VARIABLE, keys_for


def _use_secret_file(path: Path | None) -> None:
    if path:
        keys_for(path)
        os.environ.update({VARIABLE: "", FILE_VARIABLE: str(path.expanduser().absolute())})


def _use_json_logs(wanted: bool) -> None:
    if wanted:
        os.environ[JSON_LOGS_VARIABLE] = "1"


Source = Annotated[
    str | None, typer.Argument(metavar="[CONFIG]", help="A TOML file, or a shipped config's name.")
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run, or one of its checkpoints.")]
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
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Metrics = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Serve /metrics, /healthz and /livez here.")
]
SecretFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", callback=_use_secret_file, help=f"Instead of {VARIABLE}."),
]
JsonLogs = Annotated[
    bool, typer.Option("--json-logs", callback=_use_json_logs, help="Log one JSON object a line.")
]
