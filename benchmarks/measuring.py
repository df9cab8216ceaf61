"""What the benchmarks share: child processes, alternating runs, and tables."""

import argparse
import contextlib
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
from unittest import mock

import uvloop


def arguments(doc, rounds=5, **defaults):
    parser = argparse.ArgumentParser(description=doc)
    parser.add_argument("--runs", "--rounds", dest="rounds", type=int, default=rounds)
    for name, default in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    return parser.parse_args()


def command(*args):
    """Run `asyncrl` with these arguments, and give what it printed."""
    done = subprocess.run([sys.executable, "-m", "asyncrl", *args], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def _run_coroutine(function, *args):
    uvloop.run(function(*args))


@contextlib.contextmanager
def in_another_process(function, *args):
    """Run `async function(pipe, *args)`, and yield the first thing that it sends."""
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    process = spawn.Process(target=_run_coroutine, args=(function, theirs, *args))
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def from_another_process(function, *args):
    with in_another_process(function, *args) as result:
        return result


def keeping_memory():
    """For the processes that start meanwhile, turn glibc's trimming off, as a run does in its own.

    glibc gives memory back between large passes, which would cost a CNN a third of its time.
    """
    names = "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"
    return mock.patch.dict(os.environ, dict.fromkeys(names, str(1 << 32)))


def alternate(sides, rounds):
    """Call each of `sides` in turn, `rounds` times, so that noise falls on all alike."""
    results = {name: [] for name in sides}
    for _ in range(rounds):
        for name, measure in sides.items():
            results[name].append(measure())
    return results


def spread(values, form=",.0f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def print_table(heading, rows):
    print(f"\n| {' | '.join(heading)} |\n|{'---|' * len(heading)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def print_rates(title, unit, results):
    """Each side's median and range, and how many times as fast the first side is."""
    ours = statistics.median(next(iter(results.values())))
    rows = [
        (name, spread(rates), f"{ours / (statistics.median(rates) or math.nan):.2f}")
        for name, rates in results.items()
    ]
    print_table([title, unit, "First row ÷ this"], rows)
