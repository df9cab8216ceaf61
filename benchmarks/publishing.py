"""The CPU time of one publish of a small network, summed over the learner, server and replica.

All three are in one process, with sockets between them. A module with a hook for its state is
loaded by torch's `load_state_dict`, and any other by copying its tensors.
"""

import asyncio
import functools
import time

from measuring import alternate, arguments, from_another_process, print_table, spread
from workloads import network

import asyncrl

PUBLISHES = 300


async def microseconds(pipe, hook=False, replica=None):
    """`replica` has the options with which a replica binds the key, if there is one."""
    import torch

    net = torch.nn.ModuleList([network("small"), network("small")])  # an actor and a critic
    if hook:
        net.register_load_state_dict_post_hook(lambda *_: None)
    async with asyncrl.Server("tcp://127.0.0.1:0") as server:
        server.bind("policy", asyncrl.TorchModel(net, device="cpu"))
        follower = asyncrl.Server(follow=server.address)
        if replica is not None:
            follower.bind("policy", asyncrl.TorchModel(net, device="cpu"), **replica)
        async with follower, asyncrl.connect(server.address) as client:
            for count in (10, PUBLISHES):  # The first few make the models that later ones reuse.
                start = time.process_time()
                for _ in range(count):
                    version = await client.model("policy").publish(net.state_dict())
                    while follower.versions().get("policy", version) < version:
                        await asyncio.sleep(0.002)
            pipe.send((time.process_time() - start) / PUBLISHES * 1e6)


SIDES = {  # whether the module has a hook, and how a replica binds it
    "No replica": (False, None),
    "No replica, and a module with a hook": (True, None),
    "A replica": (False, {}),
    "An inline replica": (False, {"inline": True}),
}

if __name__ == "__main__":
    run = functools.partial(from_another_process, microseconds)
    sides = {name: functools.partial(run, *side) for name, side in SIDES.items()}
    results = alternate(sides, arguments(__doc__).rounds)
    rows = [(name, spread(times)) for name, times in results.items()]
    print_table(["Two of 4→64→64→2", "CPU µs a publish"], rows)
