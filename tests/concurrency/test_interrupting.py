"""An inline call that hangs is interrupted, or else its process ends."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, re, sys, time
import gymnasium, asyncrl
from asyncrl.agent.metrics import Tally
from asyncrl.concurrency import interrupting
from asyncrl.rollout.environment import limit_on_inline_calls

class Hangs(gymnasium.Wrapper):
    def step(self, action):
        exec(sys.argv[1])
        return super().step(action)

async def main():
    interrupting._GRACE_SECONDS = 1
    factory = lambda: Hangs(gymnasium.make("CartPole-v1"))
    config = asyncrl.load_config({"env": {"factory": factory, "timeout": 0.5}})
    env = asyncrl.Actor(0, config, Tally()).env
    await env.reset()
    with limit_on_inline_calls(config, or_exit=True):
        for _ in range(8):
            await env.step(0)
        time.sleep(2.2)

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("time.sleep(1000)", "EnvironmentFailed: the environment's step failed: TimeoutError"),
        ("while True: pass", "it took over env.timeout, 0.5 s"),
        ("sum(range(10**14))", "in step"),  # It keeps the interpreter's lock.
    ],
)
def test_a_step_that_hangs_does_not_freeze_its_process(step, words):
    done = subprocess.run([sys.executable, "-c", PROGRAM, step], capture_output=True, timeout=60)
    assert done.returncode == 1
    assert words in done.stderr.decode()


def test_neither_many_short_steps_nor_other_work_count_as_a_hang():
    subprocess.run([sys.executable, "-c", PROGRAM, "time.sleep(0.1)"], check=True, timeout=60)
