"""Sequence models on integers, whose answers can be checked exactly, and their full pass."""

import numpy as np
import torch

import asyncrl

PRIME = 1_000_003
FAILS = -1
ENTRY = {"mixed": np.int64(0), "seen": np.zeros(2, np.int64)}
ENTRY_BYTES = 24


def history(window, entries=None):
    return asyncrl.History(ENTRY, window, entries and entries * ENTRY_BYTES)


def one_step(x, past, factor, library):
    """Each entry depends on the whole window before it, and on the order in it."""
    entries, mask = past
    if (x == FAILS).any():
        raise ValueError("a bad row")
    assert entries["seen"].shape == (*mask.shape, 2)
    assert not mask.shape[1] or mask[:, 0].any()
    assert not (entries["mixed"] * ~mask).any()
    distances = mask.shape[1] + 1 - library.ones_like(entries["mixed"]).cumsum(1)
    read = ((entries["mixed"] + entries["seen"][:, :, 1]) * distances * mask).sum(1)
    mixed = (factor * x + read) % PRIME
    return mixed, {"mixed": mixed, "seen": library.stack([x, 2 * x], 1)}


def full_pass(steps, window):
    """The last answer of an episode. `steps` has each one's input, or its input and factor."""
    entries = []
    for step in steps:
        x, factor = step if isinstance(step, tuple) else (step, 1)
        recent = enumerate(reversed(entries[-window:]), 1)
        mixed = (factor * x + sum(distance * entry for distance, entry in recent)) % PRIME
        entries.append(mixed + 2 * x)
    return mixed


def function(x, past=None, factor=1):
    return x if past is None else one_step(x, past, factor, np)


async def async_function(x, past):
    return function(x, past)


class Module(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("factor", torch.tensor(1))

    def forward(self, x, past=None, factor=1):
        return x if past is None else one_step(x, past, self.factor * factor, torch)


def torch_model(device="cpu", **options):
    return asyncrl.TorchModel(Module(), device=device, **options)


async def play(model, inputs, past=None):
    """The last answer, and the last past."""
    for x in inputs:
        answer, past = await model(x, past=past)
    return answer, past


async def march(model, inputs, window):
    """Play (steps, episodes) in lock step, where an input of 0 starts a new episode."""
    episodes, pasts = [[] for _ in inputs[0]], [None] * len(inputs[0])
    for xs in inputs:
        for row, x in enumerate(xs.tolist()):
            episodes[row], pasts[row] = ([*episodes[row], x], pasts[row]) if x else ([x], None)
        answers, pasts = await model.many(xs, past=pasts)
        assert answers.tolist() == [full_pass(episode, window) for episode in episodes]


def long_episodes(steps=90, episodes=5):
    inputs = np.random.default_rng(0).integers(1, 1000, (steps, episodes))
    inputs[[25, 26, 40, 70], [1, 2, 1, 0]] = 0
    return inputs
