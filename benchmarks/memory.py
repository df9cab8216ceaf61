"""A transformer's memory: the speed of a past on the server, and what ppo learns with it.

`--tables` picks among the tables.
"""

import asyncio
import functools
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from measuring import (
    alternate,
    arguments,
    command,
    from_another_process,
    in_another_process,
    keeping_memory,
    print_rates,
    print_table,
    spread,
)

import asyncrl
from asyncrl.agents.ppo.memories import Sequences, Transformer

EPISODES, INPUTS, WINDOW = 64, 16, 128
SECONDS = 2
RECALL = Path(__file__).parents[1] / "examples/recall.toml"


class Memory(Transformer):
    def __init__(self):
        super().__init__(INPUTS, 128, WINDOW, layers=2)

    def forward(self, seen, past):
        return self.step_from(seen, past)

    def whole(self, recent):
        """The last step of (rows, steps, inputs), computed from those alone."""
        is_step = (torch.arange(WINDOW) == WINDOW - 1).expand(len(recent), -1)
        return self.unroll(
            recent[:, -1], Sequences(is_step, None, ~is_step, context=recent[~is_step])
        )


async def serve(pipe):
    torch.set_num_threads(1)
    async with asyncrl.Server("tcp://127.0.0.1:0") as server:
        memory = Memory()
        model = asyncrl.TorchModel(memory, device="cpu", methods=["step", "whole"])
        server.bind("memory", model, history=memory.history(None))
        pipe.send(server.address)
        await server.serve_forever()


async def rate_of(step, steps_before):
    for _ in range(steps_before):
        await step()
    steps, start = 0, time.perf_counter()
    while time.perf_counter() < start + SECONDS:
        await step()
        steps += EPISODES
    return steps / (time.perf_counter() - start)


async def call(pipe, address, way):
    recent = np.random.default_rng(0).random((EPISODES, WINDOW, INPUTS), np.float32)
    seen, pasts = recent[:, 0], [None] * EPISODES
    state = np.ones((EPISODES, Memory().state_size), np.float32)
    async with asyncrl.connect(address) as client:
        model = client.model("memory")

        async def with_pasts():
            if way == "shuffled":
                random.shuffle(pasts)
            results = await asyncio.gather(
                *(model(x, past=p) for x, p in zip(seen, pasts, strict=True))
            )
            pasts[:] = [past for _, past in results]

        if way == "carried":
            pipe.send(await rate_of(lambda: model.method("step").many(seen, state), 2))
        elif way == "resent":
            pipe.send(await rate_of(lambda: model.method("whole").many(recent), 2))
        else:
            pipe.send(await rate_of(with_pasts, WINDOW))


def served(way):
    with in_another_process(serve) as address:
        return from_another_process(call, address, way)


async def in_place(pipe):
    """A cache that is a ring. Its order would need a turn of the biases, which is left out."""
    torch.set_num_threads(1)
    memory, seen = Memory(), torch.rand(EPISODES, INPUTS)
    rings = [[torch.rand(EPISODES, 4, WINDOW, 32).transpose(1, 2) for _ in "kv"] for _ in range(2)]
    past = rings, torch.ones(EPISODES, WINDOW, dtype=torch.bool)

    async def step():
        column = random.randrange(WINDOW)
        for pair, new_pair in zip(rings, memory(seen, past)[1], strict=True):
            for ring, new in zip(pair, new_pair, strict=True):
                ring[:, column] = new

    with torch.inference_mode():
        pipe.send(await rate_of(step, 10))


def speed(rounds):
    sides = {
        "A `History`": functools.partial(served, "in order"),
        "A `History`, with the episodes in a new order each time": functools.partial(
            served, "shuffled"
        ),
        "The caller carries the keys and values": functools.partial(served, "carried"),
        "The caller sends its last 128 observations": functools.partial(served, "resent"),
        "No server, and a cache written in place": functools.partial(
            from_another_process, in_place
        ),
    }
    with keeping_memory():
        print_rates("64 episodes", "Steps/s", alternate(sides, rounds))


def score(memory, seed, *options):
    """The greedy return, and the seconds of training on one core."""
    options = [f"seed={seed}", f"settings.memory={memory}", *options]
    if memory != "transformer":  # so that their gradients mostly reach an episode's start
        options += ["settings.unroll=512", "rollout.concurrency=8"]
    with tempfile.TemporaryDirectory() as run:
        start = time.perf_counter()
        command("train", RECALL, "--serial", "--out", run, *(f"--set={one}" for one in options))
        seconds = time.perf_counter() - start
        return json.loads(command("eval", run, "--json", "--episodes", "200"))[
            "mean_return"
        ], seconds


def print_scores(title, seeds, *options):
    kinds = "transformer", "gru", "lstm"
    with ThreadPoolExecutor(2) as pool:
        runs = {k: [pool.submit(score, k, seed, *options) for seed in range(seeds)] for k in kinds}
    rows = []
    for kind, futures in runs.items():
        returns, seconds = zip(*(future.result() for future in futures), strict=True)
        rows.append((f"`{kind}`", spread(returns, ".2f"), spread(seconds)))
    print_table([title, "Return", "Seconds"], rows)


def recall(seeds):
    print_scores("Recall after 100 steps", seeds)


def popgym(seeds):
    task = "env.factory=popgym.envs.repeat_previous:RepeatPreviousMedium"
    print_scores("POPGym's `RepeatPreviousMedium`", seeds, task)


TABLES = {table.__name__: table for table in (speed, recall, popgym)}

if __name__ == "__main__":
    args = arguments(__doc__, rounds=3, tables=",".join(TABLES))
    for name in args.tables.split(","):
        TABLES[name](args.rounds)
