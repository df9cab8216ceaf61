"""TorchRL's ways to batch one-row calls. Each function takes (network, callers, seconds)."""

import collections
import contextlib
import functools
import time

from calling import Load, crowd
from measuring import from_another_process
from workloads import ROWS, network


def keep_in_flight(submit, callers, seconds):
    """For peers that return futures: one thread with many in flight, which beats many threads."""
    flying, latencies, calls = collections.deque(), [], 0
    for duration in (seconds / 4, seconds):
        latencies, calls, start = [], 0, time.perf_counter()
        while (now := time.perf_counter()) < start + duration:
            flying.append((now, submit()))
            if len(flying) >= callers:
                sent, future = flying.popleft()
                future.result()
                calls += 1
                if calls % callers == 0:
                    latencies.append(time.perf_counter() - sent)
    return Load.of(calls / (now - start), latencies)


async def _torchrl(pipe, name, callers, seconds):
    import torch
    from tensordict import TensorDict
    from torchrl.modules.inference_server import InferenceServer, ThreadingTransport

    def collate(items):  # Faster than its own, and than stacking the TensorDicts.
        return TensorDict({"x": torch.stack([item.get("x") for item in items])}, [len(items)])

    def policy(batch):
        return TensorDict({"y": net(batch.get("x"))}, batch.batch_size)

    net = network(name)
    row, transport = TensorDict({"x": torch.from_numpy(ROWS[name])}), ThreadingTransport()
    options = {"collate_fn": collate, "collect_stats": False, "policy_version_key": None}
    with InferenceServer(policy, transport, max_batch_size=256, **options):
        client = transport.client()
        pipe.send(keep_in_flight(lambda: client.submit(row), callers, seconds))


def torchrl(*work):
    return from_another_process(_torchrl, *work)


def _as_module(name):
    from tensordict.nn import TensorDictModule

    return TensorDictModule(network(name), in_keys=["x"], out_keys=["y"])


@contextlib.contextmanager
def _slot_call(client, name):
    import torch
    from tensordict import TensorDict

    torch.set_num_threads(1)
    request = TensorDict({"x": torch.from_numpy(ROWS[name])})
    yield lambda _: client(request)


def torchrl_slots(name, processes, seconds):
    """Its server in a process of its own, with a slot of shared memory for each caller."""
    import torch
    from tensordict import TensorDict
    from torchrl.modules.inference_server import ProcessInferenceServer, ProcessSlotTransport

    row = torch.from_numpy(ROWS[name])
    answer = TensorDict({"y": network(name)(row), "policy_version": torch.tensor(0)})
    server = ProcessInferenceServer(
        policy_factory=functools.partial(_as_module, name),
        transport=ProcessSlotTransport(TensorDict({"x": row}), answer, num_slots=processes),
        max_batch_size=256,
    )
    server.start()
    try:
        calls = [functools.partial(_slot_call, one, name) for one in server.clients(processes)]
        return crowd(calls, name, seconds)
    finally:
        server.shutdown()
