"""Simulations a second in 256 games of Gumbel self-play, beside mctx and the bare forward pass.

asyncrl plays OpenSpiel's games, a coroutine each, with its server in a second process. Inline, two
processes play half of the games each, and run the network on their own loops. mctx plays pgx's
games, and JAX compiles the game, the search and the network into one program for all cores. The
network is alike on all sides: two convolutions of 32 planes, and two dense layers. glibc's trimming
is off on all sides.
"""

import asyncio
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from measuring import (
    alternate,
    arguments,
    from_another_process,
    in_another_process,
    keeping_memory,
    print_rates,
)

import asyncrl
from asyncrl import search
from asyncrl.agents.selfplay import Settings
from asyncrl.agents.selfplay.loading import rules_of
from asyncrl.agents.selfplay.matches.match import Evaluator

GAMES, WIDTH, HIDDEN, WARM_UP_SECONDS = 256, 32, 64, 1.0


class Work(NamedTuple):
    spiel: str
    pgx: str
    shape: tuple[int, int, int]
    moves: int
    simulations: int


WORKS = {
    "Connect Four": Work("connect_four", "connect_four", (4, 6, 7), 7, 16),
    "Go, 9 × 9": Work("go(board_size=9)", "go_9x9", (5, 9, 9), 82, 32),
}


def network(work):
    import torch
    from torch import nn

    class Net(nn.Sequential):
        def forward(self, planes):
            outputs = super().forward(planes)
            return outputs[:, :-1], outputs[:, -1].tanh()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    planes, height, width = work.shape
    layers = []
    for inputs in (planes, WIDTH):
        layers += [nn.Conv2d(inputs, WIDTH, 3, padding=1), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(WIDTH * height * width, HIDDEN), nn.ReLU()]
    return Net(*layers, nn.Linear(HIDDEN, work.moves + 1)).requires_grad_(False)


def rate_of(step, simulations, seconds):
    step()
    start, done = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < seconds:
        step()
        done += simulations
    return done / spent


async def bare(pipe, work, seconds):
    import torch

    net, batch = network(work), torch.rand(GAMES // 2, *work.shape)
    pipe.send(rate_of(lambda: net(batch), len(batch), seconds))


async def serve(pipe, work):
    async with asyncrl.Server("tcp://127.0.0.1:0") as server:
        server.bind("net", asyncrl.TorchModel(network(work), device="cpu"))
        pipe.send(server.address)
        await server.serve_forever()


async def rate_of_games(client, work, count, seconds):
    rules, rng = rules_of(Settings(game=work.spiel, residual=True)), np.random.default_rng(0)
    done = 0

    async def play(evaluator):
        def expand(state, move):
            nonlocal done
            done += 1
            return evaluator.expand(state, move)

        while True:
            state = rules.start(rng)
            while rules.outcome(state) is None:
                found = await search.gumbel(
                    await evaluator.node(state), expand, work.simulations, rng
                )
                state = rules.play(state, found.action)

    async with asyncio.TaskGroup() as group:
        games = [
            group.create_task(play(Evaluator(rules, client.model("net")))) for _ in range(count)
        ]
        await asyncio.sleep(WARM_UP_SECONDS)
        done, start = 0, time.perf_counter()
        await asyncio.sleep(seconds)
        rate = done / (time.perf_counter() - start)
        for game in games:
            game.cancel()
    return rate


async def play_ours(pipe, address, work, seconds):
    async with asyncrl.connect(address) as client:
        pipe.send(await rate_of_games(client, work, GAMES, seconds))


def ours(work, seconds):
    with in_another_process(serve, work) as address:
        return from_another_process(play_ours, address, work, seconds)


async def play_half_inline(pipe, both_are_ready, work, seconds):
    async with asyncrl.Server() as server, asyncrl.connect(server) as client:
        server.bind("net", asyncrl.TorchModel(network(work), device="cpu"), inline=True)
        both_are_ready.wait()
        pipe.send(await rate_of_games(client, work, GAMES // 2, seconds))


def ours_inline(work, seconds):
    half = play_half_inline, multiprocessing.get_context("spawn").Barrier(2), work, seconds
    with ThreadPoolExecutor(2) as threads:
        halves = [threads.submit(from_another_process, *half) for _ in range(2)]
        return sum(one.result() for one in halves)


def in_jax(work):
    """The network, as a function from pgx's states to masked logits and values."""
    import jax

    planes, height, width = work.shape
    sizes = (3, 3, planes, WIDTH), (3, 3, WIDTH, WIDTH), (WIDTH * height * width, HIDDEN)
    rng = np.random.default_rng(0)
    *kernels, dense = (np.float32(rng.normal(0, 0.03, size)) for size in sizes)
    heads = np.float32(rng.normal(0, 0.03, (HIDDEN, work.moves + 1)))

    def forward(states):
        some = np.arange(planes) % states.observation.shape[-1]
        hidden = states.observation[..., some].astype(np.float32)
        for kernel in kernels:
            layout = "NHWC", "HWIO", "NHWC"
            hidden = jax.lax.conv_general_dilated(
                hidden, kernel, (1, 1), "SAME", None, None, layout
            )
            hidden = jax.nn.relu(hidden)
        outputs = jax.nn.relu(hidden.reshape(GAMES, -1) @ dense) @ heads
        logits = jax.numpy.where(states.legal_action_mask, outputs[:, :-1], -1e9)
        return logits, jax.numpy.tanh(outputs[:, -1])

    return forward


async def theirs(pipe, work, seconds):
    import jax
    import mctx
    import pgx

    game, forward = pgx.make(work.pgx), in_jax(work)
    step, first = (
        jax.vmap(game.step),
        jax.vmap(game.init)(jax.random.split(jax.random.key(0), GAMES)),
    )

    def expand(_, __, actions, states):
        children = step(states, actions)
        logits, values = forward(children)
        rewards = children.rewards[np.arange(GAMES), states.current_player]
        goes_on = 1.0 - children.terminated
        return mctx.RecurrentFnOutput(
            reward=rewards, discount=-goes_on, prior_logits=logits, value=goes_on * values
        ), children

    @jax.jit
    def after_a_move(key, states):
        key, for_search = jax.random.split(key)
        logits, values = forward(states)
        root = mctx.RootFnOutput(prior_logits=logits, value=values, embedding=states)
        illegal = ~states.legal_action_mask
        found = mctx.gumbel_muzero_policy((), for_search, root, expand, work.simulations, illegal)
        states = step(states, found.action)
        restart = jax.vmap(jax.numpy.where)
        return key, jax.tree.map(
            lambda new, old: restart(states.terminated, new, old), first, states
        )

    now = [jax.random.key(1), first]

    def move():
        now[:] = jax.block_until_ready(after_a_move(*now))

    move()  # The first two calls compile it.
    pipe.send(rate_of(move, GAMES * work.simulations, seconds))


def main():
    args = arguments(__doc__, seconds=4.0)
    for title, work in WORKS.items():
        sides = {
            "asyncrl, inline": lambda work=work: ours_inline(work, args.seconds),
            "asyncrl, through a server": lambda work=work: ours(work, args.seconds),
            "mctx": lambda work=work: from_another_process(theirs, work, args.seconds),
            "The bare pass, on one core": lambda w=work: from_another_process(
                bare, w, args.seconds
            ),
        }
        with keeping_memory():
            print_rates(title, "Simulations/s", alternate(sides, args.rounds))


if __name__ == "__main__":
    main()
