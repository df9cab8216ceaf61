"""No text of a user's can pass for a line of asyncrl's own."""

import asyncio
import io
import urllib.request
from pathlib import Path

import msgspec
from commands import run, sets
from fakes import Scale, free_address
from rich.console import Console

from asyncrl.log import log
from asyncrl.monitoring.panel import render
from asyncrl.monitoring.status import compare, read
from asyncrl.run.roles.agent_servers import monitored

CARELESS = Path(__file__).with_name("careless.toml")
FORGERY = "a\nforged\rforged\u2028forged\x85forged\x1b[1Eforged"


def assert_forges_nothing(output):
    assert "forged" in output
    assert "\x1b" not in output
    assert not [line for line in output.splitlines() if line.lstrip().startswith("forged")]


def test_in_a_log_line_or_its_traceback(caplog):
    log.warning(FORGERY, figures={FORGERY: FORGERY}, exc_info=ValueError(FORGERY))
    assert_forges_nothing(caplog.text)
    assert "\n  | ValueError: a\n  | forged" in caplog.text


def test_in_the_error_that_ends_a_run(tmp_path):
    options = "--serial", "--out", tmp_path / FORGERY, *sets(settings__mistake="forged")
    assert_forges_nothing(run("train", CARELESS, *options, status=1, cwd=tmp_path).err)


def test_in_the_figures_of_eval(tmp_path):
    options = CARELESS, "--serial", "--out", tmp_path
    run("train", *options, cwd=tmp_path)
    done = run("eval", tmp_path, "--episodes", 1, *sets(eval__episodes=2))
    assert_forges_nothing(done.out)
    assert "use --episodes" in done.err


async def test_in_status_and_prometheus(server, client):
    server.bind(FORGERY, Scale())
    server.add_queue(f"{FORGERY}2", 1)
    status = compare(await read(client), await read(client))
    console = Console(file=io.StringIO(), width=500)
    console.print(render(msgspec.structs.replace(status, bottleneck=FORGERY)))
    assert_forges_nothing(console.file.getvalue())

    pages = free_address()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    async with monitored(server, pages, stall_seconds=60):
        with await asyncio.to_thread(
            direct.open, pages.replace("tcp", "http") + "/metrics"
        ) as page:
            assert_forges_nothing(page.read().decode())
