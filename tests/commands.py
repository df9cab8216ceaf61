"""Running the command line in real processes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

TOY = str(Path(__file__).parent / "toy" / "toy.toml")
ASYNCRL = [sys.executable, "-m", "asyncrl"]
_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS, IFF_UP
os.execvp(sys.argv[1], sys.argv[1:])
"""


def sets(**values):
    """`stop__seconds=1` is `--set=stop.seconds=1`."""
    return [f"--set={key.replace('__', '.')}={value}" for key, value in values.items()]


def toy_with(folder, code, **settings):
    """The arguments for the toy agent, some of whose parts the code replaces."""
    imports = "import asyncio, time\nfrom pathlib import Path\nfrom toy_agent import *\n"
    (folder / "changed_toy.py").write_text(f"{imports}HERE = Path({str(folder)!r})\n{code}")
    return TOY, *sets(agent=folder / "changed_toy.py", **settings)


def nameless_file():
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Command:
    """A command in a session of its own, by which its children can be found."""

    def __init__(self, *args, program=ASYNCRL, **options):
        self._out, self._err = (nameless_file() for _ in ("out", "err"))
        streams = {"stdout": self._out, "stderr": self._err}
        self.process = subprocess.Popen(
            [*program, *map(str, args)], start_new_session=True, **streams | options
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.signal_all(signal.SIGKILL)
        self.process.wait()
        self.out, self.err = self.read(self._out), self.read(self._err)
        os.close(self._out)
        os.close(self._err)

    def read(self, descriptor=None):
        return os.pread(descriptor or self._err, 1 << 24, 0).decode()

    def output(self):
        return self.read(self._out)

    def signal_all(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def family(self):
        """The live processes of the session: their ids, and their command lines."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                state, _, _, session = (folder / "stat").read_text().rpartition(")")[2].split()[:4]
                if int(session) == self.process.pid and state != "Z":
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
        return found

    def child(self, name):
        return next(pid for pid, line in self.family().items() if line.strip().endswith(name))

    def until(self, condition, seconds=90):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            assert self.process.poll() is None or condition(), self.read()
            assert time.monotonic() < deadline, self.read()
            time.sleep(0.01)
        return result

    def ends_with(self, status, seconds=100):
        try:
            assert self.process.wait(seconds) == status, self.read()
        except subprocess.TimeoutExpired:
            raise AssertionError(f"it is still running:\n{self.read()}") from None
        self.leaves_no_process()

    def leaves_no_process(self):
        deadline = time.monotonic() + 5
        while self.family() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert not self.family()


def in_own_network(*program):
    """The program in a network namespace with only loopback. Skips where none is allowed."""
    unshare = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this machine allows no network namespace")
    return [*unshare, sys.executable, "-c", _LOOPBACK_UP, *program]


def run(*args, status=0, **options):
    with Command(*args, **options) as command:
        command.ends_with(status)
    return command


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def metrics(folder):
    path = folder / "metrics.jsonl"
    whole = path.read_text().rpartition("\n")[0] if path.exists() else ""
    return [json.loads(line) for line in whole.splitlines()]


def checkpoints(folder):
    return sorted((folder / "checkpoints").glob("*"))


def evaluate(folder, *args):
    return json.loads(run("eval", folder, "--json", *args).out)
