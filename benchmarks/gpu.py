"""The GPU's benchmarks: a ResNet beside its bare forward pass, and small calls from many cores."""

import concurrent.futures
import functools
import os
import sys
import tempfile

import torch
from calling import call_from, serve
from measuring import alternate, arguments, from_another_process, in_another_process, print_rates
from workloads import ROWS, bare_forward


def served(name, servers, clients, callers, seconds, **options):
    """Calls a second, from `clients` processes spread over `servers` of them."""
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor(64) as pool:
        contexts = [
            in_another_process(serve, name, f"ipc://{folder}/{index}", options)
            for index in range(servers)
        ]
        addresses = list(pool.map(lambda context: context.__enter__(), contexts))

        def client(index):
            work = addresses[index % servers], ROWS[name], callers, seconds
            return from_another_process(call_from, *work).rate

        try:
            return sum(pool.map(client, range(clients)))
        finally:
            for context in contexts:
                context.__exit__(None, None, None)


def main():
    args = arguments(__doc__, rounds=3, seconds=4.0, device="cuda")
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("there is no CUDA device; --device cpu only tries the script out")
    cores, on = len(os.sched_getaffinity(0)), {"device": args.device}
    work = "resnet", 1, max(1, cores // 4), 512 if args.device == "cuda" else 4, args.seconds
    resnet = functools.partial(served, *work, max_batch=512, precision="bfloat16", **on)
    bare = bare_forward, "resnet", args.seconds, 1, args.device, "bfloat16"
    sides = {"asyncrl": resnet, "asyncrl, CUDA graphs": functools.partial(resnet, graphs=True)}
    if args.device == "cuda":
        sides["Bare forward pass"] = lambda: from_another_process(*bare)
    print_rates("ResNet, bfloat16", "Calls/s", alternate(sides, args.rounds))
    sides = {
        f"{servers} servers, CUDA graphs": functools.partial(
            served,
            "small",
            servers,
            max(1, cores - servers),
            2048,
            args.seconds,
            **on,
            max_batch=4096,
            graphs=True,
        )
        for servers in (1, max(2, cores // 5))
    }
    print_rates(f"4→64→64→2, {cores} cores", "Calls/s", alternate(sides, args.rounds))


if __name__ == "__main__":
    main()
