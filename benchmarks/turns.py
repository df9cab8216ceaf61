"""What a step costs a worker apart from its environment and its model, and what PPO's pass costs.

The environments do nothing. Each row beneath a first one leaves out a trick, and so shows its gain.
"""

import asyncio
import functools
import time
from unittest import mock

import gymnasium
import numpy as np
import torch
import uvloop
from measuring import alternate, arguments, print_table, spread

import asyncrl
from asyncrl.agents.ppo.network import Network
from asyncrl.reports import Tally
from asyncrl.rollout.seats import lanes

COUNT, TURNS = 64, 300
ACTIONS = np.zeros(COUNT, int)


class Idle(gymnasium.Env):
    observation_space, action_space = (
        gymnasium.spaces.Box(-1, 1, (4,)),
        gymnasium.spaces.Discrete(2),
    )
    observation = np.zeros(4, np.float32)

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 1.0, False, False, {}


def new_actors():
    config, tally = asyncrl.load_config({"env.factory": Idle}), Tally()
    return [asyncrl.Actor(number, config, tally) for number in range(COUNT)]


async def through_seats():
    async with asyncrl.Seats(new_actors()) as seats:
        start = time.perf_counter()
        for _ in range(TURNS):
            await anext(seats)
            seats.act(ACTIONS)
        return 1e6 * (time.perf_counter() - start) / (TURNS * COUNT)


def without_lanes():
    with mock.patch.object(lanes, "_FEWEST", COUNT + 1):
        return uvloop.run(through_seats())


async def through_coroutines():
    async def play(env):
        await env.reset()
        for _ in range(TURNS):
            await asyncio.sleep(0)  # in place of the wait for a model
            await env.step(0)

    start = time.perf_counter()
    await asyncio.gather(*(play(actor.env) for actor in new_actors()))
    return 1e6 * (time.perf_counter() - start) / (TURNS * COUNT)


def one_pass(in_numpy):
    config = asyncrl.load_config("cartpole")
    network = Network(asyncrl.survey(config)[None], config)
    network.is_quick = in_numpy
    observations = torch.zeros(COUNT, 4)
    with torch.inference_mode():
        start = time.perf_counter()
        for _ in range(TURNS):
            network.play(observations)
        return 1e6 * (time.perf_counter() - start) / TURNS


def show(heading, sides, rounds):
    results = alternate(sides, rounds)
    print_table(heading, [(name, spread(times, ".1f")) for name, times in results.items()])


if __name__ == "__main__":
    args = arguments(__doc__)
    torch.set_num_threads(1)
    ways = {
        "`Seats`": lambda: uvloop.run(through_seats()),
        "`Seats`, checking each row by itself": without_lanes,
        "`actor.env`, with a task's turn for each step": lambda: uvloop.run(through_coroutines()),
    }
    show([f"{COUNT} idle environments", "µs a step"], ways, args.rounds)
    passes = {
        "NumPy": functools.partial(one_pass, True),
        "torch": functools.partial(one_pass, False),
    }
    show([f"PPO's pass of {COUNT} CartPole rows", "µs"], passes, args.rounds)
