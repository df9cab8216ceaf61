"""PPO beside its peers: on uneven simulators, to a mean return of 475 on CartPole, and on Pong.

On CartPole all stop when the last 100 episodes average 475. Runs alternate, each with a new seed.
"Training" is from the first step to the last, and "command" includes start-up and exit.
--sample-factory and --rllib take the Python of an environment that has that peer.
"""

import functools
import importlib.util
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
from uneven import ENVIRONMENTS, SECONDS, SETTINGS, STEP_SECONDS

import asyncrl


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def script(python, name, *args):
    return json.loads(output_of(python, Path(__file__).with_name(name), *args).splitlines()[-1])


def peer(python, name, task, seed):
    return script(python, "training_peers.py", name, task, seed)


def ours(config, seed, *options):
    with tempfile.TemporaryDirectory() as folder:
        options = f"--set=seed={seed}", f"--out={folder}", *options
        output_of(sys.executable, "-m", "asyncrl", "train", config, *options)
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        return json.loads(Path(folder, "summary.json").read_text()) | {"lines": list(lines)}


def our_uneven(seed):
    """Only steps that were trained on count."""
    settings = {f"settings.{key}": value for key, value in SETTINGS.items()}
    settings |= {"env.factory": "uneven:Uneven", "env.mode": "thread", "stop.seconds": SECONDS}
    settings |= {"stop.mean_return": "none", "import_paths": [str(Path(__file__).parent.resolve())]}
    run = ours("cartpole", seed, *(f"--set={k}={json.dumps(v)}" for k, v in settings.items()))
    steps = min(run["env_steps"], run["updates"] * SETTINGS["batch_size"])
    return run | {"steps_per_second": steps / run["seconds"]}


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


def uneven(args):
    lock_step = functools.partial(script, sys.executable, "lock_step.py", "uneven")
    sides = {"asyncrl": our_uneven, "A lock-step loop": lock_step}
    if python := args.sample_factory:
        sides["Sample Factory"] = functools.partial(script, python, "uneven_factory.py")
    results, rows = alternate({name: seeded(run) for name, run in sides.items()}, args.rounds), []
    for name, runs in results.items():
        rates = [run["steps_per_second"] for run in runs]
        share = statistics.median(rates) * STEP_SECONDS / ENVIRONMENTS
        overheads = [run["command"] - run["seconds"] for run in runs]
        rows.append((name, spread(rates), f"{share:.2f}", spread(overheads, ".1f")))
    print_table(["Uneven simulators", "Steps/s", "÷ the limit", "Start-up and exit, s"], rows)


def cartpole(args):
    baselines = functools.partial(peer, sys.executable, "stable_baselines3")
    sides = {
        "asyncrl `cartpole-vector`": functools.partial(ours, "cartpole-vector"),
        "asyncrl `cartpole`": functools.partial(ours, "cartpole"),
        "A lock-step loop": functools.partial(script, sys.executable, "lock_step.py", "plain"),
    }
    if importlib.util.find_spec("stable_baselines3"):
        sides["Stable-Baselines3"] = functools.partial(baselines, "plain")
        sides["Stable-Baselines3, native vector"] = functools.partial(baselines, "vector")
    if python := args.sample_factory:
        sides["Sample Factory"] = functools.partial(peer, python, "sample_factory", "plain")
    if python := args.rllib:
        sides["RLlib"] = functools.partial(peer, python, "rllib", "plain")
    results, rows = alternate({name: seeded(run) for name, run in sides.items()}, args.rounds), []
    for name, runs in results.items():
        solved = f"{sum(run['mean_return'] >= TARGET for run in runs)} of {len(runs)}"
        seconds, command = ([run[key] for run in runs] for key in ("seconds", "command"))
        rates = spread([run["env_steps"] / run["seconds"] for run in runs])
        rows.append((name, solved, rates, spread(seconds, ".1f"), spread(command, ".1f")))
    print_table(["CartPole-v1", "Solved", "Steps/s", "Training, s", "Command, s"], rows)


def pong(args):
    sides = {"asyncrl `pong`": seeded(our_pong)}
    if python := args.sample_factory:
        sides["Sample Factory"] = seeded(functools.partial(peer, python, "sample_factory", "pong"))
    results = alternate(sides, args.rounds)
    rates = {name: [run["steps_per_second"] for run in runs] for name, runs in results.items()}
    print_rates("Pong", "Trained-on steps/s", rates)


if __name__ == "__main__":
    args = arguments(__doc__, tables="uneven,cartpole,pong", sample_factory="", rllib="")
    for table in args.tables.split(","):
        {"uneven": uneven, "cartpole": cartpole, "pong": pong}[table](args)
