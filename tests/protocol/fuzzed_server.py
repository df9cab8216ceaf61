"""A server with every service. It prints its address, and serves until its input is closed."""

import asyncio
import logging
import resource
import sys

from fakes import Scale

import asyncrl

LIMITS = asyncrl.Limits(message_bytes=1 << 20, weights_bytes=1 << 20, rows=1 << 13)


async def same(*args, **kwargs):
    return args, kwargs


async def main(address, directory):
    replay = asyncrl.Replay(8, seed=0)

    async def empty_the_replay():
        replay.load_state_dict(asyncrl.Replay(8, seed=0).state_dict())

    server = asyncrl.Server(address, directory=directory, limits=LIMITS, session_timeout=3600)
    server.bind("f", Scale(2))
    server.bind("echo", lambda *args, **_: args)
    server.bind("each", lambda rows, **_: rows, collate=list, split=lambda rows, _: rows)
    server.bind("sum", lambda x, past: (past[0].sum(1), x), history=asyncrl.History(0.0, 4))
    server.expose("same", same)
    server.expose("empty the replay", empty_the_replay)
    server.add_queue("q")
    server.add_replay("r", replay)
    server.bind("honest", Scale(1))
    server.add_queue("honest")
    server.add_replay("honest", asyncrl.Replay(1))
    async with server:
        print(server.address, flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))  # to spare the machine
    logging.basicConfig(level=logging.ERROR)
    asyncio.run(main(*sys.argv[1:]))
