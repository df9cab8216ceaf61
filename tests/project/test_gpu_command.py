"""benchmarks/gpu.py, in a venv that has only what it says it needs."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import venv
from pathlib import Path

import pytest
from venvs import link_distributions, needed_by

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    home = tmp_path_factory.mktemp("gpu")
    venv.create(home, symlinks=True)
    lines = (ROOT / "benchmarks/gpu-requirements.txt").read_text().splitlines()
    names = [line for line in lines if not line.startswith("#")]
    named = [importlib.metadata.distribution(name) for name in names]
    link_distributions(home, [*named, *(other for one in named for other in needed_by(one))])
    return home / "bin/python"


def gpu_command(python, root, report, *args):
    command = [python, root / "benchmarks/gpu.py", "--device", "cpu", "--out", report, *args]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": ""}, cwd=report.parent)
    return done.returncode, report.read_text()


@pytest.mark.timeout(480)
def test_the_short_form_writes_every_figure_though_a_test_file_crashes(python, tmp_path):
    for name in ("asyncrl", "configs", "benchmarks", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "tests/models/test_memory.py").write_text("import os; os.abort()")
    status, report = gpu_command(python, tmp_path, tmp_path / "report.md", "--short")
    assert status == 1
    assert "| tests/models/test_memory.py | FAILED" in report
    assert re.search(r"test_on_a_device.py \| \d+ passed", report)
    rates = re.findall(r"^\| (Bare pass|eager) \| ([\d,]+) ", report, re.M)
    assert [name for name, _ in rates] == ["Bare pass", "eager"] * 2
    assert all(int(rate.replace(",", "")) > 0 for _, rate in rates)
    assert "Failed: tests. It took" in report
