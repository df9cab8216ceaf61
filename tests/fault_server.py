"""A server process for the fault tests, at the address and in the directory that it is given."""

import asyncio
import sys

from fakes import Scale

import asyncrl


async def main(address, directory):
    server = asyncrl.Server(address, directory=directory)
    server.bind("f", Scale(2))
    server.add_queue("q", 16)
    server.add_replay("r", asyncrl.Replay(1000))

    async def count_tasks():
        return len(asyncio.all_tasks())

    server.expose("count_tasks", count_tasks)
    async with server:
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
