"""The program of a run's child processes.

It reads one line of JSON from its parent, and writes events as JSON lines to a descriptor.
"""

import asyncio
import atexit
import contextlib
import gc
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

import uvloop

from asyncrl.concurrency.lifeline import exit_with_parent
from asyncrl.concurrency.tasks import first_of
from asyncrl.config.loading import config_from
from asyncrl.errors import (
    ConfigError,
    Disconnected,
    Error,
    RemoteError,
    RequestError,
    explain_missing_torch,
)
from asyncrl.run.roles.hosting import Emit, host_learner, host_replica, host_run
from asyncrl.run.roles.process_setup import log_to_stderr
from asyncrl.run.roles.worker import run_worker
from asyncrl.transport.secret import FILE_VARIABLE, VARIABLE


async def _run(job: dict[str, Any], emit: Emit) -> None:
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[str] = loop.create_future()

    def request_stop(cause: str) -> None:
        if not stop.done():
            stop.set_result(cause)

    config = config_from(job["config"])
    config.run_dir = Path(job["run_dir"]) if job["run_dir"] else None
    loop.add_signal_handler(signal.SIGTERM, request_stop, "interrupt")
    loop.add_signal_handler(signal.SIGUSR1, request_stop, "failure")
    if job["kind"] == "server":
        emit("summary", await host_run(config, job["address"], stop, emit, **job["options"]))
    elif job["kind"] == "learner":
        # A scheduler signals every process at once. The learner waits to hear it from the server.
        await host_learner(config, job["address"], job["timeout"])
        emit("ended", True)
    elif job["kind"] == "replica":
        following = host_replica(config, job["primary"], job["address"], job["timeout"], emit)
        emit("ended", await first_of(following, stop) is None)
    else:
        working = run_worker(
            config,
            job["addresses"],
            job["role"],
            job["index"],
            job["timeout"],
            lambda: emit("healthy", True),
        )
        emit("ended", await first_of(working, stop) is None)


def main() -> None:
    job = json.loads(sys.stdin.buffer.readline())
    exit_with_parent()
    sys.path[:] = job["sys_path"]
    if "secret" in job:
        os.environ.update({VARIABLE: job["secret"], FILE_VARIABLE: ""})
    if cores := job.get("cores", {}).get(job["kind"]):
        os.sched_setaffinity(0, cores)
    log_to_stderr(job["name"])
    events = os.fdopen(int(sys.argv[1]), "w", buffering=1)
    os.set_inheritable(events.fileno(), False)

    def emit(name: str, value: Any) -> None:
        events.write(json.dumps([name, value]) + "\n")

    # Thousands of short-lived futures would set off collections that find nothing.
    gc.set_threshold(20_000, 20, 20)
    status = 0
    try:
        uvloop.run(_run(job, emit))
    except BaseException as raised:
        error = explain_missing_torch(raised, f"the agent {job['config']['agent']!r}")
        status = 2 if isinstance(error, ConfigError) else 1
        plain = isinstance(error, Error) and not isinstance(error, RemoteError | RequestError)
        emit("unreachable", isinstance(error, Disconnected))
        emit("error", str(error) if plain else traceback.format_exc().rstrip())
    with contextlib.suppress(OSError):
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)  # Taking torch apart takes most of a second, and a stuck thread for ever.


if __name__ == "__main__":
    main()
