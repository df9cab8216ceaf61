"""Calls a second and their latency, beside the floor, the bare forward pass and TorchRL.

Each caller makes one-row calls, one after another. TorchRL is left out if it is not installed.
"""

import functools
import importlib.util
import statistics

import inference_peers as peers
from calling import Load, our_crowd, ours
from floor import floor, floor_crowd
from measuring import (
    alternate,
    arguments,
    from_another_process,
    keeping_memory,
    print_table,
    spread,
)
from workloads import bare_forward


def bare(name, callers, seconds):
    with keeping_memory():
        return Load.of(from_another_process(bare_forward, name, seconds), [])


OURS, FLOOR, BARE = {"asyncrl": ours}, {"The floor": floor}, {"Bare forward pass": bare}
INLINE = {"asyncrl, inline": functools.partial(ours, inline=True)}
TORCHRL = {"TorchRL, in-process": peers.torchrl}
CROWDS = {
    "asyncrl": our_crowd,
    "asyncrl, with a secret": functools.partial(our_crowd, secret="a benchmark's"),
    "The floor": floor_crowd,
    "TorchRL, slots": peers.torchrl_slots,
}
TABLES = {  # the title, the network, the callers, and the sides
    "crowd": ("4→64→64→2, 16 processes of one caller", "small", 16, CROWDS),
    "one": ("4→64→64→2, one caller", "small", 1, OURS | INLINE | FLOOR | TORCHRL),
    "small": ("4→64→64→2, 256 callers", "small", 256, OURS | INLINE | FLOOR | TORCHRL),
    "frames": ("Frames into no model, 256 callers", "nothing", 256, OURS | FLOOR | TORCHRL),
    "wide": ("128→512→512→512→8, 256 callers", "wide", 256, OURS | BARE | FLOOR),
    "cnn": ("Nature CNN, 256 callers", "cnn", 256, OURS | BARE),
}


def measure(table, args):
    title, network, callers, systems = TABLES[table]
    sides = {
        name: functools.partial(system, network, callers, args.seconds)
        for name, system in systems.items()
        if "TorchRL" not in name or importlib.util.find_spec("torchrl")
    }
    results, rows, medians = alternate(sides, args.rounds), [], {}
    for name, loads in results.items():
        rates, *latencies = zip(*loads, strict=True)
        medians[name] = statistics.median(rates)
        shown = [f"{statistics.median(one):,.0f}".replace("nan", "") for one in latencies]
        rows.append((name, spread(rates), f"{medians['asyncrl'] / medians[name]:.2f}", *shown))
    print_table([title, "Calls/s", "First row ÷ this", "p50, µs", "p99, µs"], rows)


if __name__ == "__main__":
    args = arguments(__doc__, seconds=2.0, tables=",".join(TABLES))
    for table in args.tables.split(","):
        measure(table, args)
