"""Training beside its peers. --tables chooses among these, and a peer that is missing is left out.

cartpole: PPO's steps a second on 64 CartPoles. solve: the seconds until the last 100 episodes
average 475. uneven-64 and uneven-256: PPO on that many simulators whose steps differ in length.
memory, dict, pettingzoo, atari, dqn and selfplay: work that asyncrl was not tuned on. "uneven" and
"untuned" stand for their groups.

A rate is of the steps that were trained on, over --seconds that begin after the first update. The
sides alternate for --runs, each time with a new seed. --beside takes another checkout of asyncrl,
which then runs too. --only keeps the sides whose names match a regular expression.
"""

import functools
import importlib.util
import itertools
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import alternate, arguments, print_rates, print_table, spread
from training_tasks import FIRST_STEPS, STEP_SECONDS, TARGET_RETURN, TASKS, WARM_UP_SECONDS

HERE = Path(__file__).resolve().parent
START_SECONDS = 60  # after which a run that has not warmed up counts as training on nothing
PEERS = {  # by the function in training_peers.py, which is named after the peer's module
    "hand_written": "A hand-written loop",
    "pufferlib": "PufferLib",
    "rlgym_learn": "rlgym-learn",
    "stable_baselines3": "Stable-Baselines3",
    "torchrl": "TorchRL's collector, without training",
}
UNTUNED = {  # each table's title, and its peers
    "memory": ("PPO with an LSTM", []),
    "dict": ("PPO with Dict observations", ["stable_baselines3"]),
    "pettingzoo": ("PPO on PettingZoo's tic-tac-toe", []),
    "atari": ("PPO on Pong's frames", ["stable_baselines3"]),
    "dqn": ("DQN on CartPole", ["stable_baselines3"]),
    "selfplay": ("Self-play on Connect Four", []),
}
LOCAL = {"rollout.inference": "local"}


# One run of asyncrl


def config_of(name):
    """The task as a config, by dotted key."""
    if name == "selfplay":
        game = {"settings.game": "connect_four", "settings.residual": True, "settings.width": 32}
        return {"agent": "selfplay", "rollout.concurrency": 256} | game
    task = TASKS[name]
    return {
        "agent": "dqn" if name == "dqn" else "ppo",
        "import_paths": [str(HERE)],
        "env.factory": f"training_tasks:{task.make.__name__}",
        "rollout.concurrency": task.count,
    } | {f"settings.{key}": value for key, value in task.settings.items()}


def start_training(checkout, config, seed, folder):
    """`config` is a shipped one's name, or a dict. The run goes into `folder`/run."""
    if isinstance(config, dict):
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in config.items()]
        config = Path(folder, "config.toml")
        config.write_text("".join(lines))
    command = sys.executable, "-m", "asyncrl", "train", config, f"--set=seed={seed}", "--out=run"
    variables = os.environ | {"PYTHONPATH": str(checkout)}
    with Path(folder, "output").open("w") as output:
        return subprocess.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output)


def lines_since_first_update(folder):
    path = Path(folder, "run", "metrics.jsonl")
    *whole, _ = path.read_text().split("\n") if path.exists() else [""]
    return [line for line in map(json.loads, whole) if line["updates"]]


def all_have_stepped(config):
    """Only the uneven simulators tell, and only they may be slow to start."""
    if config.get("env.factory") != "training_tasks:Uneven":
        return True
    return len(Path(os.environ[FIRST_STEPS]).read_text().split()) >= config["rollout.concurrency"]


def our_rate(checkout, config, seconds, seed):
    with tempfile.TemporaryDirectory() as folder:
        deadline = time.monotonic() + START_SECONDS + seconds
        with start_training(checkout, config, seed, folder) as training:
            try:
                lines, warm_at = [], None
                while not lines or lines[-1]["seconds"] - lines[0]["seconds"] < seconds:
                    time.sleep(0.25)
                    if training.poll() is not None:
                        sys.exit(Path(folder, "output").read_text())
                    if time.monotonic() > deadline:
                        return {"steps_per_second": 0.0}
                    written = lines_since_first_update(folder)
                    if written and all_have_stepped(config):
                        warm_at = warm_at or written[-1]["seconds"] + WARM_UP_SECONDS
                        lines = [line for line in written if line["seconds"] >= warm_at]
            finally:
                training.terminate()
    first, last = lines[0], lines[-1]
    steps = trained_steps(last) - trained_steps(first)
    return {"steps_per_second": steps / (last["seconds"] - first["seconds"])}


def trained_steps(line):
    """PPO drops the steps that have become stale."""
    return line["env_steps"] - line.get("dropped_steps", 0)


def our_solution(checkout, config, seed):
    with tempfile.TemporaryDirectory() as folder:
        if start_training(checkout, config, seed, folder).wait():
            sys.exit(Path(folder, "output").read_text())
        return json.loads(Path(folder, "run", "summary.json").read_text())


# The sides of a table. Each is a function of the seed.


def our_sides(args, run, configs, *rest):
    checkouts = {"": HERE.parent}
    if args.beside:
        checkouts[f", in {args.beside}"] = Path(args.beside).resolve()
    return {
        name + place: functools.partial(run, checkout, config, *rest)
        for place, checkout in checkouts.items()
        for name, config in configs.items()
    }


def peer_sides(peers, task, *seconds):
    def run(peer, seed):
        command = sys.executable, HERE / "training_peers.py", peer, task, seed, *seconds
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(done.stdout.splitlines()[-1])

    found = [peer for peer in peers if peer == "hand_written" or importlib.util.find_spec(peer)]
    return {PEERS[peer]: functools.partial(run, peer) for peer in found}


def measure(sides, args):
    """Each side's results, with the seconds of the whole command and until each first step."""

    def timed(name, seeds):
        with tempfile.NamedTemporaryFile("r") as first_steps:
            os.environ[FIRST_STEPS] = first_steps.name
            start = time.time()
            result = sides[name](next(seeds)) | {"command": time.time() - start}
            print(name, result, file=sys.stderr)
            return result | {"first_steps": [float(line) - start for line in first_steps]}

    chosen = [name for name in sides if re.search(args.only, name)]
    runs = {name: functools.partial(timed, name, itertools.count()) for name in chosen}
    return alternate(runs, args.rounds)


def column(runs, key):
    return [run[key] for run in runs]


# The tables


def rates(title, task, changes, peers, args):
    configs = {name: config_of(task) | change for name, change in changes.items()}
    sides = our_sides(args, our_rate, configs, args.seconds) | peer_sides(peers, task, args.seconds)
    results = {
        name: column(runs, "steps_per_second") for name, runs in measure(sides, args).items()
    }
    if results:
        print_rates(title, "Steps/s", results)


def cartpole(args):
    changes = {"asyncrl": {}, "asyncrl, local": LOCAL}
    peers = "hand_written", "pufferlib", "stable_baselines3", "torchrl"
    rates("PPO on CartPole", "cartpole", changes, peers, args)


def untuned(task, args):
    title, peers = UNTUNED[task]
    rates(title, task, {"asyncrl": {}}, peers, args)


def solve(args):
    configs = {f"asyncrl `{name}`": name for name in ("cartpole", "cartpole-vector")}
    sides = our_sides(args, our_solution, configs)
    sides |= peer_sides(["hand_written", "stable_baselines3"], "cartpole")
    rows = []
    for name, runs in measure(sides, args).items():
        solved = sum(mean >= TARGET_RETURN for mean in column(runs, "mean_return"))
        times = [spread(column(runs, key), ".1f") for key in ("seconds", "command")]
        rows.append((name, f"{solved} of {len(runs)}", spread(column(runs, "env_steps")), *times))
    print_table(["CartPole-v1", "Solved", "Steps", "Training, s", "Command, s"], rows)


def uneven(task, args):
    count = TASKS[task].count
    modes = {"asyncrl, processes": "process", "asyncrl, threads": "thread"}
    configs = {name: config_of(task) | {"env.mode": mode} for name, mode in modes.items()}
    sides = our_sides(args, our_rate, configs, args.seconds) | peer_sides(PEERS, task, args.seconds)
    rows, medians = [], []
    for name, runs in measure(sides, args).items():
        each_rate = column(runs, "steps_per_second")
        medians.append(statistics.median(each_rate))
        ratios = medians[-1] * STEP_SECONDS / count, medians[0] / (medians[-1] or math.nan)
        starts = [max(t) if len(t) >= count else math.inf for t in column(runs, "first_steps")]
        rows.append((name, spread(each_rate), *(f"{r:.2f}" for r in ratios), spread(starts, ".1f")))
    heading = "Steps/s", "÷ the limit", "First row ÷ this", "Until all have stepped, s"
    print_table([f"{count} uneven simulators", *heading], rows)


GROUPS = {"uneven": ["uneven-64", "uneven-256"], "untuned": list(UNTUNED)}
TABLES = {"cartpole": cartpole, "solve": solve}
TABLES |= {task: functools.partial(uneven, task) for task in GROUPS["uneven"]}
TABLES |= {task: functools.partial(untuned, task) for task in GROUPS["untuned"]}

if __name__ == "__main__":
    args = arguments(__doc__, tables=",".join(TABLES), seconds=10.0, beside="", only="")
    names = [name for word in args.tables.split(",") for name in GROUPS.get(word, [word])]
    if unknown := [name for name in names if name not in TABLES]:
        sys.exit(f"there is no table {unknown[0]!r}; use {', '.join([*TABLES, *GROUPS])}")
    for name in names:
        TABLES[name](args)
