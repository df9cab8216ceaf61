"""PPO beside its peers: seconds to a mean return of 475 on CartPole-v1, and steps/s on Pong.

All stop when the last 100 training episodes average 475. Runs alternate, each with a new seed.
"Training" is from the first step to the last, and "command" includes start-up and exit.
--sample-factory and --rllib take the Python of an environment that has that peer.
"""

import functools
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import alternate, arguments, print_rates, print_table, spread
from training_peers import PONG_SECONDS, TARGET

import asyncrl


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def peer(python, name, task, seed):
    script = Path(__file__).with_name("training_peers.py")
    return json.loads(output_of(python, script, name, task, seed).splitlines()[-1])


def ours(config, seed, *options):
    with tempfile.TemporaryDirectory() as folder:
        options = f"--set=seed={seed}", f"--out={folder}", *options
        output_of(sys.executable, "-m", "asyncrl", "train", config, *options)
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return json.loads(Path(folder, "summary.json").read_text()) | {"lines": list(lines)}


def our_pong(seed):
    """Steps that were trained on, between the first update and the last."""
    lines = ours("pong", seed, f"--set=stop.seconds={PONG_SECONDS}")["lines"][:-1]
    first, *_, last = (b for a, b in itertools.pairwise(lines) if b["updates"] > a["updates"])
    steps = (last["updates"] - first["updates"]) * asyncrl.load_config("pong").settings.batch_size
    return {"steps_per_second": steps / (last["seconds"] - first["seconds"])}


def seeded(run):
    seeds = itertools.count()

    def measure():
        start = time.perf_counter()
        return run(next(seeds)) | {"command": time.perf_counter() - start}

    return measure


def cartpole(args):
    baselines = functools.partial(peer, sys.executable, "stable_baselines3")
    sides = {
        "asyncrl `cartpole-vector`": functools.partial(ours, "cartpole-vector"),
        "asyncrl `cartpole`": functools.partial(ours, "cartpole"),
        "Stable-Baselines3": functools.partial(baselines, "plain"),
        "Stable-Baselines3, native vector": functools.partial(baselines, "vector"),
    }
    if python := args.sample_factory:
        sides["Sample Factory"] = functools.partial(peer, python, "sample_factory", "plain")
    if python := args.rllib:
        sides["RLlib"] = functools.partial(peer, python, "rllib", "plain")
    results, rows = alternate({name: seeded(run) for name, run in sides.items()}, args.rounds), []
    fastest = statistics.median(run["seconds"] for run in next(iter(results.values())))
    for name, runs in results.items():
        solved = f"{sum(run['mean_return'] >= TARGET for run in runs)} of {len(runs)}"
        seconds, command = ([run[key] for run in runs] for key in ("seconds", "command"))
        ratio = f"{statistics.median(seconds) / fastest:.2f}"
        rows.append((name, solved, spread(seconds, ".1f"), ratio, spread(command, ".1f")))
    print_table(["CartPole-v1", "Solved", "Training, s", "This ÷ first row", "Command, s"], rows)


def pong(args):
    sides = {"asyncrl `pong`": seeded(our_pong)}
    if python := args.sample_factory:
        sides["Sample Factory"] = seeded(functools.partial(peer, python, "sample_factory", "pong"))
    results = alternate(sides, args.rounds)
    rates = {name: [run["steps_per_second"] for run in runs] for name, runs in results.items()}
    print_rates("Pong", "Trained-on steps/s", rates)


if __name__ == "__main__":
    args = arguments(__doc__, tables="cartpole,pong", sample_factory="", rllib="")
    for table in args.tables.split(","):
        {"cartpole": cartpole, "pong": pong}[table](args)
