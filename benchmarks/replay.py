"""A local Replay beside cpprb, at a million transitions of 76 bytes."""

import statistics
import time

import cpprb
import numpy as np
from measuring import alternate, arguments, from_another_process, print_table, spread

import asyncrl

BATCH = 256
SHAPES = {"obs": (8,), "act": (1,), "rew": (1,), "next_obs": (8,), "done": (1,)}
ROWS = {name: np.ones((BATCH, *shape), np.float32) for name, shape in SHAPES.items()}
ROW = {name: rows[0] for name, rows in ROWS.items()}
PRIORITIES = np.random.default_rng(0).random(BATCH) + 0.01


def ours(size):
    replay = asyncrl.Replay(size)
    return (
        lambda: replay.add(ROW, 0.5),
        lambda: replay.add_many(ROWS, PRIORITIES),
        lambda: replay.sample(BATCH).ids,
        lambda ids: replay.prioritize(ids, PRIORITIES),
    )


def theirs(size):
    fields = {name: {"shape": shape} for name, shape in SHAPES.items()}
    replay = cpprb.PrioritizedReplayBuffer(size, fields, alpha=0.6)
    return (
        lambda: replay.add(**ROW, priorities=0.5),
        lambda: replay.add(**ROWS, priorities=PRIORITIES),
        lambda: replay.sample(BATCH, 0.4)["indexes"],
        lambda ids: replay.update_priorities(ids, PRIORITIES),
    )


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


def microseconds(function, repeats=3000):
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - start) / repeats * 1e6


async def measure(pipe, make, size):
    np.random.default_rng()  # Loading it is no part of a buffer.
    before = resident_bytes()
    add, add_many, sample, prioritize = make(size)
    for _ in range(size // BATCH + 1):
        add_many()
    sample()
    memory = (resident_bytes() - before) / (size * sum(row.nbytes for row in ROW.values()))
    drawn = [sample() for _ in range(3000)]
    pipe.send(
        {
            "Add one, µs": microseconds(add),
            "Add 256, µs": microseconds(add_many),
            "Sample 256, µs": microseconds(sample),
            "Reprioritise 256, µs": microseconds(lambda: prioritize(drawn.pop())),
            "Add, sample and reprioritise, µs": microseconds(
                lambda: (add_many(), prioritize(sample()))
            ),
            "Memory ÷ the items' bytes": memory,
        }
    )


def ragged_windows(widths):
    """Microseconds for a sample of windows, whose steps hold bytes as dqn's candidates do."""
    replay = asyncrl.Replay(100 * BATCH)
    for episode in range(100):
        texts = np.array([bytes(step) for step in range(BATCH)], object)
        observations = np.ones((BATCH, widths[episode % len(widths)]), np.float32)
        replay.add_episode(ROWS | {"candidates": texts, "obs": observations})
    return microseconds(lambda: replay.sample(BATCH, window=(0, 3)), repeats=20)


def main():
    args = arguments(__doc__, size=1_000_000)
    sides = {
        "asyncrl": lambda: from_another_process(measure, ours, args.size),
        "cpprb": lambda: from_another_process(measure, theirs, args.size),
    }
    results, rows = alternate(sides, args.rounds), []
    for name in results["asyncrl"][0]:
        mine, other = ([run[name] for run in runs] for runs in results.values())
        form = ",.0f" if "µs" in name else ".2f"
        ratio = statistics.median(other) / statistics.median(mine)
        rows.append((name, spread(mine, form), spread(other, form), f"{ratio:.2f}"))
    print_table(["", *sides, "cpprb ÷ asyncrl"], rows)

    sides = {
        "All of one shape, and stacked at once": lambda: ragged_windows([8]) / 1000,
        "Of two shapes, and stacked one by one": lambda: ragged_windows([8, 9]) / 1000,
    }
    rows = [(name, spread(times)) for name, times in alternate(sides, args.rounds).items()]
    print_table(["256 windows of 4 ragged steps", "ms a sample"], rows)


if __name__ == "__main__":
    main()
