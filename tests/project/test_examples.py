"""The code in examples/, the README and the docs runs, and the docs match the product."""

import dataclasses
import re
import runpy
import sys
import time
from pathlib import Path

import pytest
import torch
import typer.main
from commands import Command, run, summary
from fakes import free_address
from fastapi.testclient import TestClient

import asyncrl
from asyncrl.cli import app
from asyncrl.config.agents import built_in_agents, load_agent
from asyncrl.config.loading import shipped_configs
from asyncrl.protocol.messages import Notice, Op

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def printed_by(script, capsys):
    torch.manual_seed(0)
    runpy.run_path(str(script), run_name="__main__")
    return capsys.readouterr().out


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readmes_example_runs(tmp_path, capsys):
    (script := tmp_path / "readme.py").write_text(blocks("README.md", "python")[0])
    assert re.fullmatch(r"256 episodes, mean return \d+\n", printed_by(script, capsys))


def test_the_agent_that_the_docs_write_learns(tmp_path):
    (tmp_path / "reinforce.py").write_text(blocks("docs/writing-an-agent.md", "python")[0])
    (tmp_path / "reinforce.toml").write_text(blocks("docs/writing-an-agent.md", "toml")[0])
    run("train", "reinforce.toml", "--out", "run", cwd=tmp_path)
    assert summary(tmp_path / "run")["stopped_by"] == "mean_return"


@pytest.mark.parametrize("name", ["script_before", "script_after", "pettingzoo_game"])
def test_a_script_learns(name, capsys):
    lines = printed_by(ROOT / "examples" / f"{name}.py", capsys).splitlines()
    scores = [float(line.split()[-1]) for line in lines]
    assert max(scores[-4:]) > 1.1 * scores[0]


def test_goofspiel_values_each_bid(capsys):
    assert (
        len(re.findall(r"bid \d: 0\.\d\d", printed_by(ROOT / "examples/goofspiel.py", capsys))) == 5
    )


def test_the_recurrent_agent_learns_to_remember(tmp_path):
    run("train", ROOT / "examples/recurrent.toml", "--out", tmp_path)
    assert summary(tmp_path)["stopped_by"] == "mean_return"


def test_the_web_app_answers_with_ever_newer_weights():
    from fastapi_app import app

    with TestClient(app) as web:
        assert web.post("/act", json=[1, 2]).status_code == 422
        while (answer := web.post("/act", json=[0, 0, 0.1, 0]).json())["version"] < 2:
            time.sleep(0.01)
    assert answer["action"] in (0, 1)


def test_the_external_simulator_drives_the_loop(tmp_path):
    address, program = free_address(), [sys.executable, ROOT / "examples/external_simulator.py"]
    with Command("serve", "--no-learner", "--bind", address, "--out", tmp_path):
        _, *returns = run(address, program=program).out.split()
    assert [float(one) >= 8 for one in returns] == [True] * 8


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_leaves_nothing_out():
    def field_names(kind):
        return [field.name for field in dataclasses.fields(kind)]

    tables = [value for value in vars(asyncrl.Config()).values() if dataclasses.is_dataclass(value)]
    commands = typer.main.get_command(app).commands
    flags = [flag for one in commands.values() for param in one.params for flag in param.opts]
    wanted = {
        "api.md": asyncrl.__all__,
        "config.md": [
            *(name for table in tables for name in field_names(table)),
            *shipped_configs(),
        ],
        "cli.md": [*commands, *(flag for flag in flags if flag.startswith("--"))],
        "protocol.md": [*Op, *Notice],
    }
    wanted |= {
        f"agents/{name}.md": field_names(load_agent(name).settings) for name in built_in_agents()
    }
    for page, names in wanted.items():
        text = (ROOT / "docs" / page).read_text()
        assert [name for name in names if not re.search(rf"[`. ]{name}\b", text)] == [], page
