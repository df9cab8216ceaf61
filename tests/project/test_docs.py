"""The docs' examples run as they stand on the page.

A page is read as one session in an empty folder, from top to bottom:

- A Python block runs in a namespace of its own. A `text` block right after it is what it prints.
- A TOML block is loaded as a config.
- A Python or TOML block whose first line is `# NAME.py` or `# NAME.toml` is also saved there.
- Each line of an `sh` block goes to the command line. Servers and workers get processes of their
  own. The other commands run in this process, which has imported torch already, and `train` gets
  `--serial` and a small stop rule.
"""

import ast
import asyncio
import contextlib
import dataclasses
import io
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from commands import Command, metrics, sets, summary
from fakes import free_address
from in_process import invoke
from pages import COMMANDS, DOCS, FENCE, PAGES, ROOT, flags_of, sections_of

import asyncrl
from asyncrl.config.agents import load_agent
from asyncrl.run.folder import run_config

NOT_REFERENCE = {"README.md", "architecture.md", "concepts.md", "install.md", "performance.md"}

# A shell block with one of these installs something, benchmarks, or needs other machines.
CANNOT_RUN_HERE = re.compile(r"^(pip|make|conda|python) |\b(HOST|HEAD):", re.MULTILINE)

# What makes a shipped config short, and still lets its learner update.
SMALL_RUNS = {
    "cartpole": sets(stop__env_steps=400, rollout__concurrency=4, settings__batch_size=128),
    "catch-dqn": sets(stop__env_steps=300, rollout__concurrency=2, settings__min_size=50),
    "catch-efficientzero": sets(
        stop__env_steps=80,
        settings__batch_size=4,
        settings__min_size=20,
        settings__samples_per_insert=0.5,
    ),
    "tsp": sets(stop__env_steps=100, rollout__concurrency=2, settings__min_size=20),
    "counter.toml": sets(stop__env_steps=10_000),
    "stones.toml": sets(stop__env_steps=600, rollout__concurrency=8),
    "pathplan": sets(stop__env_steps=60, rollout__concurrency=2, settings__episodes_per_batch=2),
}


@dataclasses.dataclass
class Block:
    language: str
    code: str
    line: int
    prints: str | None = None

    @property
    def runs(self):
        if self.language == "sh":
            return not CANNOT_RUN_HERE.search(self.code)
        return self.language in ("python", "toml")


def blocks_of(text):
    blocks, end = [], 0
    for match in FENCE.finditer(text):
        language, code = match.groups()
        follows_python = blocks and blocks[-1].language == "python"
        if language == "text" and follows_python and not text[end : match.start()].strip():
            blocks[-1].prints = code
        else:
            blocks.append(Block(language, code, text.count("\n", 0, match.start()) + 1))
        end = match.end()
    return blocks


def shell_lines(block):
    lines = (shlex.split(line, comments=True) for line in block.code.splitlines())
    return [words for words in lines if words]


class Reader:
    """Does what a page says, in the current folder, with a free port for the default one."""

    def __init__(self, page):
        self.page = page
        self.processes = contextlib.ExitStack()
        self.address = free_address().removeprefix("tcp://")
        self.replica = free_address().removeprefix("tcp://")
        self.served_run = None

    def follow(self, block):
        if name := re.match(r"# (\w+\.(?:py|toml))\n", block.code):
            Path(name[1]).write_text(block.code)
        if block.language == "python":
            self.run_python(block)
        elif block.language == "toml":
            Path("block.toml").write_text(block.code)
            asyncrl.load_config("block.toml")
        else:
            for program, *args in shell_lines(block):
                assert program == "asyncrl"
                self.run_command([self.on_free_port(arg) for arg in args])

    def on_free_port(self, text):
        text = re.sub(r"(localhost|127\.0\.0\.1):7750", self.address, text)
        assert not re.search(r":7750\b", text)
        return text.replace("127.0.0.1:7751", self.replica)

    def run_python(self, block):
        source = "\n" * block.line + self.on_free_port(block.code)  # Keeps the line numbers.
        code = compile(source, DOCS / self.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            if coroutine := eval(code, {"__name__": "__main__"}):
                asyncio.run(coroutine)
        if block.prints is not None:
            assert printed.getvalue() == block.prints

    def run_command(self, args):
        args = self.with_address(args)
        match args:
            case ["serve", *_]:
                self.serve(args)
            case ["rollout", *_]:
                workers = self.processes.enter_context(Command(*args))
                workers.until(lambda: any(line["env_steps"] for line in metrics(self.served_run)))
            case ["status", *_] if "--watch" in args:
                status = self.processes.enter_context(Command(*args))
                status.until(lambda: "busy:" in status.output())
            case ["train", *_]:
                self.train(args)
            case [*command, ">", file]:
                Path(file).write_text(invoke(*command))
            case _:
                invoke(*args)

    def with_address(self, args):
        """Gives the free port to a command that would use the default one."""
        command, *rest = args
        flag = {
            "serve": "--bind",
            "rollout": "--connect",
            "learn": "--connect",
            "publish": "--connect",
        }.get(command)
        if flag and flag not in rest:
            return [*args, flag, self.address]
        if command == "status" and (not rest or rest[0].startswith("--")):
            return [command, self.address, *rest]
        return args

    def serve(self, args):
        if "--follow" not in args:
            self.processes.close()
        if "--out" in args:
            self.served_run = Path(value_of("--out", args))
        server = self.processes.enter_context(Command(*args))
        server.until(lambda: self.address in server.read())

    def train(self, args):
        if "--resume" in args:
            folder = Path(value_of("--resume", args))
            small = sets(stop__env_steps=summary(folder)["env_steps"] + 400)
        else:
            folder = Path(value_of("--out", args))
            small = SMALL_RUNS.get(args[1], [])  # A page's own config stops by its own rule.
        invoke(*args, "--serial", *small)
        has_learner = load_agent(run_config(folder).agent).learn is not None
        assert (summary(folder)["updates"] > 0) == has_learner
        assert summary(folder)["stopped_by"] == ("env_steps" if small else "mean_return")


def value_of(flag, args):
    return args[args.index(flag) + 1]


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("ASYNCRL_SECRET", "ASYNCRL_SECRET_FILE"):
        monkeypatch.setenv(name, "")
    yield
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run(page, empty_folder):
    reader = Reader(page)
    with reader.processes:
        for block in blocks_of(PAGES[page]):
            is_benchmark = page == "performance.md" and block.language == "sh"
            if block.runs and not is_benchmark:
                reader.follow(block)


def test_the_readmes_example_runs(capsys):
    blocks = blocks_of((ROOT / "README.md").read_text())
    examples = [block.code for block in blocks if block.language == "python"]
    with asyncrl.serve_blocking("tcp://127.0.0.1:0") as server:
        server.bind("policy", asyncrl.TorchModel(torch.nn.Linear(4, 2)))
        for example in examples:
            exec(example.replace("127.0.0.1:7750", server.address), {"__name__": "__main__"})
    assert re.match(r"\[.+\]\n256 episodes, mean return \d+\n", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES)
def test_no_python_escapes_being_run(page):
    assert not re.search("```|~~~", FENCE.sub("", PAGES[page])), "a fence was not understood"
    for block in blocks_of(PAGES[page]):
        assert block.language in ("python", "toml", "sh", "text", "")
        if not block.runs:
            assert not re.search(
                r"^\s*(import|def|async|await|assert) |asyncrl\.\w+\(", block.code, re.M
            )


@pytest.mark.parametrize("page", PAGES)
def test_commands_that_cannot_run_here_have_real_flags(page):
    blocks = [block for block in blocks_of(PAGES[page]) if block.language == "sh"]
    lines = [words for block in blocks if not block.runs for words in shell_lines(block)]
    for program, name, *args in lines:
        if program == "asyncrl":
            flags = {arg for arg in args if arg.startswith("--")}
            assert flags <= flags_of(COMMANDS[name])


@pytest.mark.parametrize("page", sorted(PAGES.keys() - NOT_REFERENCE))
def test_a_reference_page_opens_with_an_example(page):
    first = blocks_of(PAGES[page])[0]
    before = PAGES[page].splitlines()[: first.line]
    assert first.runs
    assert len(before) <= 10
    assert not any(line.startswith("|") for line in before)


def test_the_index_lists_every_page():
    listed = set(re.findall(r"\]\(([^)]+)\)", PAGES["README.md"]))
    assert PAGES.keys() - listed == {"README.md"}


def test_each_concept_has_an_example_with_its_output():
    concepts = sections_of(PAGES["concepts.md"], keep_blocks=True)
    for word in ("Call", "Row", "Batch", "Key", "Version", "Pin", "Actor", "Worker", "Learner"):
        assert any(block.prints for block in blocks_of(concepts[word])), word


@pytest.mark.parametrize("path", [*ROOT.glob("*.md"), *DOCS.rglob("*.md")], ids=lambda p: p.name)
def test_links_lead_somewhere(path):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCE.sub("", path.read_text()))
    for file, anchor in links:
        target = path.parent / file if file else path
        assert target.exists()
        if anchor:
            headings = sections_of(target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
