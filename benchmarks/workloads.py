"""The networks that the benchmarks serve, and their rows. torch is loaded only where they run."""

import itertools
import time

import numpy as np

FRAME = np.random.default_rng(0).integers(0, 256, (4, 84, 84), np.uint8)
SIZES = {"small": (4, 64, 64, 2), "wide": (128, 512, 512, 512, 8)}
ROWS = {name: np.ones(sizes[0], np.float32) for name, sizes in SIZES.items()}
ROWS |= {"cnn": FRAME, "nothing": FRAME, "resnet": FRAME, "resnet-mini": FRAME}
RESNETS = {"resnet": (128, 10), "resnet-mini": (8, 1)}
"""Channels, and residual blocks."""


def network(name):
    import torch
    from torch import nn

    class Nothing(nn.Module):
        def forward(self, rows):
            return torch.zeros(len(rows), 2)

    class Pixels(nn.Module):
        def forward(self, frames):
            return frames / 255

    class Residual(nn.Sequential):
        def forward(self, planes):
            return (planes + super().forward(planes)).relu()

    def convolution(inputs, outputs, stride=1):
        return nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs)

    torch.set_num_threads(1)
    if name == "nothing":
        return Nothing()
    layers = [Pixels()]
    if name == "cnn":
        for shape in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
            layers += [nn.Conv2d(*shape), nn.ReLU()]
        layers += [nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6)]
    elif name in RESNETS:
        wide, blocks = RESNETS[name]
        layers += [*convolution(4, wide, 2), nn.ReLU(), *convolution(wide, wide, 2), nn.ReLU()]
        for _ in range(blocks):
            layers.append(Residual(*convolution(wide, wide), nn.ReLU(), *convolution(wide, wide)))
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(wide, 6)]
    else:
        pairs = itertools.pairwise(SIZES[name])
        layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())][:-1]
    return nn.Sequential(*layers).eval().requires_grad_(False)


def forward(name):
    """The network as a function of NumPy batches."""
    import torch

    net = network(name)
    return torch.inference_mode()(lambda batch: net(torch.from_numpy(batch)).numpy())


def bare_rate(net, row, sizes, seconds, device="cpu", precision="float32"):
    """The limit: rows a second of the forward pass alone, at the best of these batch sizes."""
    import torch

    rates = []
    autocast = torch.autocast(torch.device(device).type, torch.bfloat16, precision == "bfloat16")
    with torch.inference_mode(), autocast:
        for size in sizes:
            batch, rows = torch.from_numpy(np.stack([row] * size)).to(device), 0
            net(batch).cpu()
            start = time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds / len(sizes):
                rows += len(net(batch).cpu())
            rates.append(rows / elapsed)
    return max(rates)


async def bare_forward(pipe, name, seconds):
    sizes = (64, 128, 256)  # A batch cannot be larger than the number of callers.
    pipe.send(bare_rate(network(name), ROWS[name], sizes, seconds))
