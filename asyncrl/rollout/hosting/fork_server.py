"""A process that has imported the libraries, and forks a child for each `Remote`.

A fork takes milliseconds, where a new interpreter takes half a second. The worker cannot fork
itself, since threads, ZeroMQ and CUDA do not survive a fork. The fork server has none of those. Nor
does it import the user's modules, whose generators and connections its children would then share.

It kills a child when it is told to, and all of its children when the worker has gone. When a child
ends, the fork server writes the exit status to that child's pipe of answers.
"""

import contextlib
import gc
import importlib
import itertools
import json
import mmap
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from asyncrl.errors import ConfigError
from asyncrl.output import drain_output, unblock_output
from asyncrl.process import leave_the_terminal_to_the_parent
from asyncrl.rollout.hosting import remote_messages

_REQUEST = struct.Struct("<Q")
"""A child's number. Sent with three descriptors, it starts that child. Alone, it kills it."""


class ForkServer:
    """The parent's handle. The process starts with the first child, and again if it has died."""

    def __init__(self, libraries: Sequence[str]) -> None:
        self._libraries = libraries
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket

    def fork(self, calls: int, answers: int, memory: int) -> int:
        """Start a child on these descriptors. Returns its number, for `kill`."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            number = next(self._numbers)
            socket.send_fds(self._socket, [_REQUEST.pack(number)], [calls, answers, memory])
        return number

    def kill(self, number: int) -> None:
        with self._lock, contextlib.suppress(OSError):  # The fork server has died.
            self._socket.sendall(_REQUEST.pack(number))

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(True)  # The program may have set a default timeout.
        arguments = [str(theirs.fileno()), json.dumps([*map(str, sys.path)]), *self._libraries]
        with theirs:
            theirs.setblocking(True)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )


ENV_FORKS = ForkServer(
    [
        "numpy.random",
        "asyncrl.rollout.making",
        "asyncrl.rollout.hosting.simulator",
    ]
)
"""Starts the processes of `env.mode = "process"`. It has imported all but the user's code."""


class _Child(NamedTuple):
    pid: int
    answers: int


def _keep_forking(parent: socket.socket) -> None:
    children: dict[int, _Child] = {}

    def report_ends(*_: object) -> None:
        while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            (number,) = [number for number, child in children.items() if child.pid == ended[0]]
            answers = children.pop(number).answers
            with contextlib.suppress(BrokenPipeError):
                status = os.waitstatus_to_exitcode(ended[1])
                remote_messages.write(answers, remote_messages.Writer().pack(status, None))
            os.close(answers)

    signal.signal(signal.SIGCHLD, report_ends)
    while True:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        request, descriptors, _, _ = socket.recv_fds(parent, _REQUEST.size, 3)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if not request:
            break
        (number,) = _REQUEST.unpack(request)
        if descriptors:
            calls, answers, memory = descriptors
            pid = os.fork()
            if not pid:
                parent.close()
                for sibling in children.values():
                    os.close(sibling.answers)
                _be_a_child(calls, answers, memory)
            children[number] = _Child(pid, answers)
            os.close(calls)
            os.close(memory)
        elif number in children:
            os.kill(children[number].pid, signal.SIGKILL)
    for child in children.values():
        os.kill(child.pid, signal.SIGKILL)


def _be_a_child(calls: int, answers: int, memory: int) -> NoReturn:
    status = 0
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        for descriptor in (calls, answers, memory):
            os.set_inheritable(descriptor, False)
        if generator := sys.modules.get("numpy.random"):
            generator.seed()  # Python's own is seeded again by each fork.
        unblock_output()
        _serve(remote_messages.Reader(calls), answers, remote_messages.Writer(mmap.mmap(memory, 0)))
    except (EOFError, BrokenPipeError):  # The parent has gone.
        pass
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else 1
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        drain_output()
        os._exit(status)


def _serve(calls: remote_messages.Reader, answers: int, writer: remote_messages.Writer) -> NoReturn:
    """Receive the target object, and run its calls. An answer is `(error or None, result)`."""
    folder, (sys.path[:], variables) = calls.receive()
    os.chdir(folder)
    if variables != os.environ:
        os.environ.clear()
        os.environ.update(variables)
    _, target = calls.receive()
    while True:
        method, args = calls.receive()
        try:
            answer = writer.pack(None, getattr(target, method)(*args))
        except Exception as error:  # Pickling the result may fail too.
            answer = writer.pack(_for_the_parent(error), None)
        remote_messages.write(answers, answer)


def _for_the_parent(error: Exception) -> Exception:
    """An error that is safe to pickle. The parent may not be able to import the user's class."""
    if isinstance(error, ConfigError):
        return error
    cause = traceback.format_exception_only(error)[0].strip()
    return RuntimeError(f"{cause}\n\n{''.join(traceback.format_exception(error))}")


def _main(descriptor: str, path: str, *libraries: str) -> None:
    leave_the_terminal_to_the_parent()
    # A scheduler signals every process at once, and the parent still has to close each target.
    # Ignoring the signal would pass on to the programs that a target starts, so it is handled.
    signal.signal(signal.SIGTERM, lambda *_: None)
    sys.path[:] = json.loads(path)
    for library in libraries:
        importlib.import_module(library)
    gc.freeze()  # A collection in a child would otherwise copy every page that has an object.
    _keep_forking(socket.socket(fileno=int(descriptor)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
    os._exit(0)
