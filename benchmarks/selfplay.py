"""What each of self-play's methods gains in Connect Four, in the same seconds of training.

Each variant is the config below with one change. Its `newcomer` then plays OpenSpiel's MCTS with a
short search, which shows the network's own strength more than a long one would.
"""

import json
import math
import sys
import tempfile
from pathlib import Path

from measuring import arguments, command, print_table


def sets(**settings):
    return [f"--set=settings.{key}={value}" for key, value in settings.items()]


BASE = sets(residual="true", symmetries="true", games_ahead=256, reuse_tree="true", league=0.1)
VARIANTS = {
    "All but playout caps": [],
    "No symmetries": sets(symmetries="false"),
    "No symmetries, and a plain network": sets(symmetries="false", residual="false"),
    "Actors are never held back": sets(games_ahead="none"),
    "No tree reuse": sets(reuse_tree="false"),
    "The result alone as the value's target": sets(value_lambda=1),
    "Playout caps": sets(simulations=32, full_searches=0.25, cheap_simulations=4),
}
JUDGE = sets(eval_simulations=16, eval_playouts=100)


def row_of(name, seconds, games):
    with tempfile.TemporaryDirectory() as folder:
        limits = f"--set=stop.seconds={seconds}", "--set=eval.every_steps=none"
        command("train", "connect-four", "--out", folder, *limits, *BASE, *VARIANTS[name])
        summary = json.loads(Path(folder, "summary.json").read_text())
        found = json.loads(command("eval", folder, "--json", f"--episodes={games}", *JUDGE))
    share, error = (1 + found["mean_return"]) / 2, found["std_return"] / 2 / math.sqrt(games)
    row = name, f"{summary['episodes']:,}", f"{summary['updates']:,}", f"{share:.0%} ± {error:.0%}"
    print(*row, file=sys.stderr)
    return row


if __name__ == "__main__":
    args = arguments(__doc__, rounds=1, seconds=75, games=400, only="")
    names = [name for name in VARIANTS if args.only in name] * args.rounds
    rows = [row_of(name, args.seconds, args.games) for name in names]
    print_table(["Connect Four", "Games", "Training steps", "Share of the points"], rows)
