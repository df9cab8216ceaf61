"""An inline call that hangs is interrupted, or else its process ends."""

import os
import signal
import subprocess
import sys
import time

import pytest

PROGRAM = """
import asyncio, ctypes, sys, time
import gymnasium, asyncrl
from asyncrl.reports import Tally
from asyncrl.rollout.hosting import interrupting
from asyncrl.rollout.environment import limit_on_inline_calls

class Hangs(gymnasium.Wrapper):
    def step(self, action):
        exec(sys.argv[1])
        return super().step(action)

class AwaitsAndHangs(Hangs):
    async def step(self, action):
        await asyncio.sleep(0.01)
        return super().step(action)

async def main():
    interrupting._GRACE_SECONDS = 1
    factory = lambda: (AwaitsAndHangs if sys.argv[2:] else Hangs)(gymnasium.make("CartPole-v1"))
    config = asyncrl.load_config({"env": {"factory": factory, "timeout": 0.5}})
    env = asyncrl.Actor(0, config, Tally()).env
    await env.reset()
    with limit_on_inline_calls(config):
        for _ in range(8):
            await env.step(0)
        ctypes.PyDLL(None).sleep(2)  # It keeps the interpreter's lock.

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("time.sleep(1000)", "EnvironmentFailed: the environment's step failed: TimeoutError"),
        ("while True: pass", "it took over env.timeout, 0.5 s"),
        ("try: time.sleep(1000)\nexcept OSError: pass", "it took over env.timeout, 0.5 s"),
        (
            "sum(range(10**14))",
            "does not return: it took over env.timeout",
        ),  # It keeps the interpreter's lock.
    ],
)
def test_a_step_that_hangs_does_not_freeze_its_process(step, words):
    done = subprocess.run([sys.executable, "-c", PROGRAM, step], capture_output=True, timeout=60)
    assert done.returncode
    assert words in done.stderr.decode()


@pytest.mark.parametrize("step", ["time.sleep(1000)", "try: time.sleep(9)\nexcept OSError: pass"])
def test_an_async_step_that_holds_the_loop_is_interrupted_too(step):
    command = [sys.executable, "-c", PROGRAM, step, "async"]
    done = subprocess.run(command, capture_output=True, timeout=60)
    assert "step failed: TimeoutError: it took over env.timeout" in done.stderr.decode()


def test_neither_many_short_steps_nor_other_work_count_as_a_hang():
    subprocess.run([sys.executable, "-c", PROGRAM, "time.sleep(0.1)"], check=True, timeout=60)


def test_a_run_that_is_suspended_in_a_step_goes_on():
    command = [sys.executable, "-c", PROGRAM, "print(flush=True); time.sleep(0.1)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as program:
        for _ in range(3):
            program.stdout.readline()
        os.killpg(program.pid, signal.SIGSTOP)
        time.sleep(2)
        os.killpg(program.pid, signal.SIGCONT)
        assert program.wait(60) == 0
