"""What one Atari batch of EfficientZero's reanalysis costs outside the network's own arithmetic.

It is the shipped config's batch: 256 windows of real Pong frames, and 50 simulations from each of
about 1,500 roots. The server and the worker share this process and talk over TCP, through a relay
that counts the bytes.

The network is replaced by a stub that gives outputs of the real shapes, so that all the CPU time
counts as outside it. Its priors and values are random, so the trees branch unevenly.
"""

import asyncio
import os
import time
from unittest import mock

import torch
from measuring import arguments, print_table, spread

import asyncrl
from asyncrl.agents import efficientzero
from asyncrl.agents.efficientzero.network import Network
from asyncrl.reports import Tally

HIDDEN, ACTIONS = torch.zeros(1, 64, 6, 6), 6


def initial(self, frames):
    rows = len(frames)
    return HIDDEN.expand(rows, -1, -1, -1), torch.randn(rows, ACTIONS), torch.rand(rows)


def recurrent(self, hidden, actions, memory):
    rows = len(hidden)
    return hidden, torch.randn(rows, ACTIONS), torch.rand(rows), torch.rand(rows) / 10, memory


class Relay:
    """Counts the bytes that pass in both directions."""

    def __init__(self, address):
        self.port, self.passed = int(address.rpartition(":")[2]), 0

    async def serve(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
        await asyncio.gather(self.carry(reader, far_writer), self.carry(far_reader, writer))

    async def carry(self, reader, writer):
        while data := await reader.read(1 << 20):
            self.passed += len(data)
            writer.write(data)
            await writer.drain()
        writer.close()


async def seconds_of_batch(client, config):
    actor, start = asyncrl.Actor(1, config, None), time.process_time()
    await efficientzero.roles["reanalyse"](client, config, actor)
    return time.process_time() - start


async def measure(rounds):
    # As between two machines, no rows go through shared memory.
    os.memfd_create = mock.Mock(side_effect=OSError)
    Network.initial, Network.recurrent = initial, recurrent
    torch.set_num_threads(1)
    brief = {"settings.min_size": 64, "settings.queue": rounds + 3, "env.kwargs.max_frames": 600}
    config = asyncrl.load_config(
        "atari-efficientzero", brief | {"settings.samples_per_insert": 1e6}
    )
    async with asyncrl.Server("tcp://127.0.0.1:0") as server:
        efficientzero.setup(server, config)
        async with asyncrl.connect(server.address) as client:
            rows = config.settings.batch_size
            await client.store.update({"updates": 0, "highest_priority": 1.0, "batch_rows": rows})
            await efficientzero.play(client, config, asyncrl.Actor(0, config, Tally()))
            await seconds_of_batch(client, config)  # The first also pays for new memory.
            seconds = [await seconds_of_batch(client, config) for _ in range(rounds)]
        relay = Relay(server.address)
        async with await asyncio.start_server(relay.serve, "127.0.0.1", 0) as listener:
            address = f"tcp://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
            async with asyncrl.connect(address) as client:
                await seconds_of_batch(client, config)
    row = "One batch", spread(seconds, ".2f"), f"{relay.passed / 1e6:,.0f}"
    print_table(["Reanalysis", "CPU seconds", "MB sent"], [row])


if __name__ == "__main__":
    asyncio.run(measure(arguments(__doc__).rounds))
