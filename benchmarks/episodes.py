"""The examples whose episodes do not fit a Gym loop: their scores, and what a callback costs.

Each example is trained as it is, once for each seed. `--tables` picks among the tables.
"""

import json
import sys
import tempfile
import time

import episode_rules
from episode_rules import EXAMPLES
from gymnasium.spaces import Discrete
from measuring import alternate, arguments, command, print_table, spread

import asyncrl

DECISIONS = 200_000


def trained(example, seeds, score, *options):
    """Train with each seed. Gives the lists of `score(run)`'s figures, and then the seconds."""
    rows = []
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as run:
            start = time.perf_counter()
            command("train", EXAMPLES / example, "--out", run, f"--set=seed={seed}", *options)
            seconds = time.perf_counter() - start
            rows.append((*score(run), seconds))
        print(example, *options, rows[-1], file=sys.stderr)
    return zip(*rows, strict=True)


def dispatching(seeds):
    def score(run):
        return [episode_rules.dispatching_cost(asyncrl.load_policy(run))]

    costs, seconds = trained("dispatching.toml", seeds, score)
    rules = [(name, f"{cost:,.0f}", "") for name, cost in episode_rules.dispatching_rules().items()]
    print_table(
        ["Dispatching", "Cost", "Seconds"], [("ppo", spread(costs), spread(seconds)), *rules]
    )


def simple_spread(seeds):
    def score(run):
        policy = asyncrl.load_policy(run)
        return [episode_rules.spread_return(lambda world, seen: list(map(policy, seen)))]

    rules = episode_rules.spread_rules()
    least, most = rules.values()
    rows = []
    for name, keys in ("ppo, with the central critic", "['state']"), ("ppo, without", "[]"):
        option = f"--set=settings.critic_only={keys}"
        returns, seconds = trained("simple_spread.toml", seeds, score, option)
        shares = [(one - least) / (most - least) for one in returns]
        rows.append((name, spread(returns, ".2f"), spread(shares, ".0%"), spread(seconds)))
    rows += [(name, f"{value:.2f}", "", "") for name, value in rules.items()]
    print_table(["`simple_spread`", "Return", "Of the way to the rule", "Seconds"], rows)


def connect_four(seeds):
    def score(run):
        wins = json.loads(command("eval", run, "--json", "--episodes", "1000"))["mean_return"]
        elos = [one["elo"] for one in json.loads(command("rate", run, "--json"))["ratings"]]
        print([round(elo) for elo in elos], file=sys.stderr)
        return wins, elos[len(elos) // 2], elos[-1]

    wins, *others = trained("connect_four.toml", seeds, score)
    heading = ["Connect Four", "Won against random play", "Elo halfway", "Last Elo", "Seconds"]
    print_table(heading, [("ppo", spread(wins, ".1%"), *map(spread, others))])


def simulate(decide, rng):
    for _ in range(DECISIONS):
        decide(0, 1.0, minutes=1)


def called_directly():
    simulate(lambda observation, reward=0.0, **info: 0, None)


def through_the_environment():
    env = asyncrl.CallbackEnv(simulate, Discrete(1), Discrete(1))
    env.reset()
    for _ in range(DECISIONS):
        env.step(0)


def callback(rounds):
    def timed(play):
        start = time.perf_counter()
        play()
        return (time.perf_counter() - start) * 1e6 / DECISIONS

    sides = {
        "Through `CallbackEnv`": lambda: timed(through_the_environment),
        "With a plain function for `decide`": lambda: timed(called_directly),
    }
    rows = [(name, spread(times, ".2f")) for name, times in alternate(sides, rounds).items()]
    print_table(["An idle simulator", "µs a decision"], rows)


TABLES = {table.__name__: table for table in (dispatching, simple_spread, connect_four, callback)}

if __name__ == "__main__":
    args = arguments(__doc__, rounds=3, tables=",".join(TABLES))
    for name in args.tables.split(","):
        TABLES[name](args.rounds)
