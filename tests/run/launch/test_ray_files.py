"""Which of the user's files travel, and which a node uses. test_clusters.py runs them on Ray."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import asyncrl
from asyncrl.config.schema import Config, EnvTable
from asyncrl.run.folder import config_text

ray_files = pytest.importorskip("asyncrl.run.launch.ray_files")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def project(tmp_path, monkeypatch):
    write(tmp_path / "project", {"maze.py": "", "data/level.txt": "new"})
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "project"


def send(project, *import_paths, factory="maze:make"):
    """Leaves `sys.path` as Ray does on a node."""
    paths = [str(path) for path in import_paths or [project]]
    files = ray_files.user_files(Config(import_paths=paths, env=EnvTable(factory=factory)), True)
    if files.folders:
        gathered = ray_files.gather(files, project.with_name("node"))
        sys.path[:0] = [str(project), str(gathered.parent)]
    return files


def names_here():
    return {str(path) for path in Path().rglob("*") if path.is_file()}


def test_code_and_data_travel_but_no_run_environment_or_ignored_file(project):
    write(project.parent, {"elsewhere/big.bin": ""})
    (project / "linked").symlink_to(project.parent / "elsewhere")
    (project / "data/circle").symlink_to(project)
    (project / "broken").symlink_to("nowhere")
    os.mkfifo(project / "pipe")
    travel = {"other/config.toml": "seed = 1", "data/kept.mp4": "", "data/raw": "", "top.csv": ""}
    stay = {
        ".gitignore": "data/",
        ".rayignore": "*.mp4\n!kept.mp4\nraw/",
        "data/.rayignore": "*.csv",
        "runs/old/config.toml": config_text(Config()),
    }
    others = ".env .git/HEAD env/pyvenv.cfg conda/conda-meta/history __pycache__/maze.pyc"
    others += " runs/new/.run.lock runs/new/server.json data/film.mp4 raw/all.bin data/all.csv"
    write(project, travel | stay | dict.fromkeys(others.split(), ""))
    files = send(project)
    shutil.rmtree(project)
    ray_files.adopt(files)
    assert names_here() == {"maze.py", "data/level.txt", "linked/big.bin", *travel}


def test_a_rayignore_may_name_what_to_keep(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("top.py", "sub/a.py", "sub/b.bin"):
        (tmp_path / name).touch()
    (tmp_path / ".rayignore").write_text("*\n!*/\n!*.py\n")
    found = ray_files._walk(tmp_path, {}, frozenset())
    assert {path.name for path in found if path.is_file()} == {"top.py", "a.py"}
    (tmp_path / ".rayignore").write_text("data\\\n")
    with pytest.raises(asyncrl.ConfigError, match=r"\.rayignore: .*data"):
        list(ray_files._walk(tmp_path, {}, frozenset()))


def test_the_working_directory_and_each_import_path_keep_their_places(project):
    write(project.parent, {"lib/tools.py": "", "project/.hidden/more.py": ""})
    files = send(project, project.with_name("lib"), project / ".hidden", factory="tools:make")
    shutil.rmtree(project)
    shutil.rmtree(project.with_name("lib"))
    ray_files.adopt(files)
    assert names_here() == {"maze.py", "data/level.txt", ".hidden/more.py"}
    assert sys.path[-2:] == [os.path.abspath("../lib"), os.path.abspath(".hidden")]
    assert Path("../lib/tools.py").exists()


@pytest.mark.parametrize("factory", [None, "gymnasium:make", "asyncrl.envs:make"])
def test_nothing_travels_for_installed_code(project, factory):
    write(project, {"asyncrl/__init__.py": ""})
    assert not send(project, factory=factory).folders


def test_a_node_uses_its_own_folder_if_it_is_alike_or_on_a_shared_disk(project):
    files = send(project)
    shutil.copy("maze.py", "alike.py")
    os.replace("alike.py", "maze.py")
    (project / "data/level.txt").write_text("newer")
    assert not ray_files.adopt(files)
    assert (Path.cwd(), sys.path[-1]) == (project, str(project))


def test_a_node_with_an_old_file_uses_the_copy_and_still_finds_what_only_it_has(project):
    files = send(project)
    write(project, {"data/level.txt": "old", "data/huge.bin": "the node's"})
    os.utime("data/level.txt", (0, 0))
    sys.path.insert(1, str(project))  # as PYTHONPATH does
    ray_files.adopt(files)
    assert Path("data/level.txt").read_text() == "new"
    assert Path("data/huge.bin").read_text() == "the node's"
    assert sys.path[0] == os.getcwd()


def test_too_large_a_folder_is_refused_with_its_largest_part(project):
    for name in "ab":
        with open(project / "data" / name, "wb") as sparse:
            sparse.truncate(300 << 20)
    with pytest.raises(asyncrl.ConfigError, match=f"{project}/data has at least 600 MiB"):
        send(project)
    write(project, {".rayignore": "data"})
    send(project)


def test_a_name_that_ray_cannot_send_is_refused(project):
    write(project, {os.fsdecode(b"caf\xe9.txt"): ""})
    with pytest.raises(asyncrl.ConfigError, match=r"project/caf.*not UTF-8"):
        send(project)
