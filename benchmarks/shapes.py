"""Calls of the shapes that agents make, beside one plain array, from 256 callers to no network."""

import functools
import itertools

import numpy as np
from calling import drive
from measuring import alternate, arguments, from_another_process, in_another_process, print_rates

import asyncrl
from asyncrl.agents.spaces.observations import pad

ROW = np.ones(8, np.float32)


def trim(output, calls):
    return [row[: len(points)] for row, (points,) in zip(output, calls, strict=True)]


async def serve(pipe):
    async with asyncrl.Server("tcp://127.0.0.1:0") as server:
        server.bind("plain", lambda row: row)
        server.bind("nest", lambda seen, state: {"action": seen["map"].argmax(1), "state": state})
        server.bind(
            "ragged",
            lambda points: points.sum(2),
            collate=lambda calls: pad([points for (points,) in calls]),
            split=trim,
        )
        pipe.send(server.address)
        await server.serve_forever()


async def call_from(pipe, address, key, seconds):
    sets = itertools.cycle([np.ones((size, 2), np.float32) for size in range(3, 24)])
    async with asyncrl.connect(address) as client:
        model = client.model(key)
        call = {
            "plain": model,
            "nest": lambda row: model.stamped({"map": row, "energy": 1.0}, row),
            "ragged": lambda _: model.stamped(next(sets)),
        }[key]
        pipe.send((await drive(call, ROW, 256, seconds)).rate)


if __name__ == "__main__":
    args = arguments(__doc__, seconds=1.0)
    titles = {"plain": "One array", "nest": "A stamped nest", "ragged": "Ragged rows"}
    with in_another_process(serve) as address:
        sides = {
            title: functools.partial(from_another_process, call_from, address, key, args.seconds)
            for key, title in titles.items()
        }
        print_rates("Shape", "Calls/s", alternate(sides, args.rounds))
