"""CPU microseconds that the tree takes for one simulation, with a model that costs nothing."""

import asyncio
import statistics
import time

import numpy as np
from measuring import arguments, print_table

from asyncrl import search

MOVES, SIMULATIONS, SEARCHES, ROOTS = (7, 81, 362), 50, 100, 256
POOL = 1024  # of made-up nodes


async def singly(name, moves, is_board):
    """A board has two players, and masks that rule out one move in five. Otherwise, neither."""
    rng = np.random.default_rng(0)
    logits, values = rng.normal(size=(POOL, moves)).astype(np.float32), rng.uniform(-1, 1, POOL)
    legal = (rng.random((POOL, moves)) < 0.8) | (np.arange(moves) == 0)
    legal, players = (legal, (0, 1)) if is_board else ([None] * POOL, (0, 0))
    nodes = [
        [search.Node((n, p), logits[n], values[n], 0.0, legal[n], p) for p in players]
        for n in range(POOL)
    ]

    async def expand(state, action):
        number, player = state
        return nodes[(31 * number + action + 1) % POOL][1 - player]

    start = time.process_time()
    for number in range(SEARCHES):
        await getattr(search, name)(nodes[number][0], expand, SIMULATIONS, rng)
    return (time.process_time() - start) / (SEARCHES * SIMULATIONS)


def together(name, moves):
    rng = np.random.default_rng(0)
    logits, values = rng.normal(size=(POOL, moves)).astype(np.float32), rng.uniform(-1, 1, POOL)

    def node(numbers):
        return search.Node(numbers, logits[numbers], values[numbers])

    def expand(numbers, actions):
        return node((31 * numbers + actions + 1) % POOL)

    start = time.process_time()
    getattr(search, name)(node(np.arange(ROOTS)), expand, SIMULATIONS, rng)
    return (time.process_time() - start) / (ROOTS * SIMULATIONS)


def measure():
    found = {}
    for name in ("puct", "gumbel"):
        for label, is_board in ((f"`{name}`", False), (f"`{name}`, two players and masks", True)):
            found[label] = [1e6 * asyncio.run(singly(name, moves, is_board)) for moves in MOVES]
        found[f"`{name}_many`"] = [1e6 * together(f"{name}_many", moves) for moves in MOVES]
    return found


def main():
    args = arguments(__doc__)
    asyncio.run(singly("puct", MOVES[0], False))  # The process's first search also imports code.
    runs, rows = [measure() for _ in range(args.rounds)], []
    for name in runs[0]:
        by_moves = zip(*(run[name] for run in runs), strict=True)
        rows.append([name, *(f"{statistics.median(times):.1f}" for times in by_moves)])
    print_table(["µs a simulation", *(f"{moves} moves" for moves in MOVES)], rows)


if __name__ == "__main__":
    main()
