"""Calls a second and their latency, beside the bare forward pass and the peers.

Each caller makes one-row calls, one after another. Peers that are not installed are left out.
Ray probes a public address to find its own; a network namespace with loopback prevents that.
"""

import functools
import importlib.util
import statistics

import inference_peers as peers
from calling import Load, ours
from measuring import alternate, arguments, from_another_process, print_table, spread
from workloads import bare_forward


def bare(name, callers, seconds, threads=1):
    return Load.of(from_another_process(bare_forward, name, seconds, threads), [])


SIDES = {  # the module that each needs, and how to measure it
    "asyncrl, TCP": ("asyncrl", ours),
    "asyncrl, ipc": ("asyncrl", functools.partial(ours, transport="ipc")),
    "asyncrl, in-process": ("asyncrl", functools.partial(ours, transport="in-process")),
    "Bare forward pass": ("torch", bare),
    "Bare, on two threads": ("torch", functools.partial(bare, threads=2)),
    "TorchRL, in-process": ("torchrl", peers.torchrl),
    "portal": ("portal", peers.portal),
    "Ray actor": ("ray", peers.ray),
    "Plain zmq.asyncio": ("zmq", peers.plain),
}
TCP, IPC, INSIDE, BARE, TWO, TORCHRL, PORTAL, RAY, PLAIN = SIDES
TABLES = {  # the title, the network, the callers, and the sides
    "small": ("4→64→64→2, 256 callers", "small", 256, [TCP, TORCHRL, PORTAL, RAY, PLAIN]),
    "wide": ("128→512→512→512→8, 256 callers", "wide", 256, [TCP, BARE, TWO, TORCHRL]),
    "cnn": ("Nature CNN, 256 callers", "cnn", 256, [IPC, TCP, BARE, TORCHRL]),
    "frames": ("Frames into no model, 256 callers", "nothing", 256, [IPC, TCP, INSIDE, TORCHRL]),
    "one": ("4→64→64→2, one caller", "small", 1, [TCP, INSIDE, TORCHRL]),
}


def measure(table, args):
    title, network, callers, names = TABLES[table]
    sides = {
        name: functools.partial(SIDES[name][1], network, callers, args.seconds)
        for name in names
        if importlib.util.find_spec(SIDES[name][0])
    }
    results, rows, medians = alternate(sides, args.rounds), [], {}
    for name, loads in results.items():
        rates, *latencies = zip(*loads, strict=True)
        medians[name] = statistics.median(rates)
        shown = [f"{statistics.median(one):,.0f}".replace("nan", "") for one in latencies]
        rows.append((name, spread(rates), f"{medians[names[0]] / medians[name]:.2f}", *shown))
    print_table([title, "Calls/s", "First row ÷ this", "p50, µs", "p99, µs"], rows)
    return title, medians


def draw(tables, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(7, 1.5 * len(tables)), layout="constrained")
    for (axes,), (title, rates) in zip(
        figure.subplots(len(tables), squeeze=False), tables, strict=True
    ):
        colours = ["C0" if name.startswith("asyncrl") else "0.7" for name in rates]
        axes.barh(list(rates), list(rates.values()), color=colours)
        axes.invert_yaxis()
        axes.set_title(title, loc="left", fontsize=10)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("calls a second")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    args = arguments(__doc__, seconds=2.0, tables=",".join(TABLES), plot="")
    measured = [measure(table, args) for table in args.tables.split(",")]
    if args.plot:
        draw(measured, args.plot)
