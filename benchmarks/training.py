"""Seconds to a mean return of 475 on CartPole-v1, beside Stable-Baselines3 tuned for wall time.

Both stop when the last 100 training episodes average 475. Runs alternate, each in a new process.
"Training" is from the first step to the last, and "command" includes start-up and exit.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET, MAX_STEPS = 475, 1_000_000


def stable_baselines3(seed):
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env

    class StopAtTarget(BaseCallback):
        def _on_step(self):
            recent = self.model.ep_info_buffer
            if len(recent) == 100 and self.locals["dones"].any():
                self.mean_return = sum(episode["r"] for episode in recent) / 100
            return self.mean_return < TARGET

    torch.set_num_threads(1)  # Faster than two, on a network this small.
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", n_envs=32, seed=seed),
        n_steps=32,
        batch_size=512,
        n_epochs=4,
        learning_rate=3e-3,
        gamma=0.98,
        gae_lambda=0.8,
        seed=seed,
        device="cpu",
    )
    callback = StopAtTarget()
    callback.mean_return = 0.0
    start = time.perf_counter()
    model.learn(MAX_STEPS, callback=callback)
    seconds = time.perf_counter() - start
    return {
        "seconds": seconds,
        "env_steps": model.num_timesteps,
        "mean_return": callback.mean_return,
    }


def run_peer(seed):
    command = [sys.executable, __file__, "--peer", str(seed)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def run_asyncrl(seed):
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "asyncrl",
            "train",
            f"--set=seed={seed}",
            f"--out={folder}",
        ]
        subprocess.run(command, check=True, capture_output=True)
        return json.loads(Path(folder, "summary.json").read_text())


def spread(values, form):
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer is not None:
        print(json.dumps(stable_baselines3(args.peer)))
        return
    sides = {"asyncrl": run_asyncrl, "Stable-Baselines3": run_peer}
    results = {name: [] for name in sides}
    for seed in range(args.seeds):
        for name, run in sides.items():
            start = time.perf_counter()
            results[name].append(run(seed) | {"command": time.perf_counter() - start})
    print(f"{'':20}{'solved':8}{'training, s':22}{'command, s':22}steps")
    for name, runs in results.items():
        solved = f"{sum(run['mean_return'] >= TARGET for run in runs)}/{len(runs)}"
        training, command = (
            spread([run[key] for run in runs], ".1f") for key in ("seconds", "command")
        )
        steps = spread([run["env_steps"] for run in runs], ",.0f")
        print(f"{name:20}{solved:8}{training:22}{command:22}{steps}")


if __name__ == "__main__":
    main()
