"""The networks that the benchmarks serve, and their rows. torch is loaded only where they run."""

import itertools
import time

import numpy as np

FRAME = np.random.default_rng(0).integers(0, 256, (4, 84, 84), np.uint8)
SIZES = {"small": (4, 64, 64, 2), "wide": (128, 512, 512, 512, 8)}
ROWS = {name: np.ones(sizes[0], np.float32) for name, sizes in SIZES.items()}
ROWS |= {"cnn": FRAME, "nothing": FRAME, "resnet": FRAME}


def network(name, threads=1):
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

    torch.set_num_threads(threads)
    if name == "nothing":
        return Nothing()
    layers = [Pixels()]
    if name == "cnn":
        for shape in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
            layers += [nn.Conv2d(*shape), nn.ReLU()]
        layers += [nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6)]
    elif name == "resnet":
        layers += [*convolution(4, 128, 2), nn.ReLU(), *convolution(128, 128, 2), nn.ReLU()]
        for _ in range(10):
            layers.append(Residual(*convolution(128, 128), nn.ReLU(), *convolution(128, 128)))
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 6)]
    else:
        pairs = itertools.pairwise(SIZES[name])
        layers = [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())][:-1]
    return nn.Sequential(*layers).eval().requires_grad_(False)


def forward(name):
    """The network as a function of NumPy batches."""
    import torch

    net = network(name)
    return torch.inference_mode()(lambda batch: net(torch.from_numpy(batch)).numpy())


async def bare_forward(pipe, name, seconds, threads=1, device="cpu", precision=None):
    """The limit: rows a second of the forward pass alone, at its best batch size."""
    import torch

    net, rates = network(name, threads).to(device), []
    sizes = (32, 64, 128, 256) if name == "cnn" else (128, 256, 512, 1024)
    dtype = getattr(torch, precision or "bfloat16")
    with torch.inference_mode(), torch.autocast(device, dtype, enabled=bool(precision)):
        for size in sizes:
            batch, rows = torch.from_numpy(np.stack([ROWS[name]] * size)).to(device), 0
            net(batch).cpu()
            start = time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds / len(sizes):
                rows += len(net(batch).cpu())
            rates.append(rows / elapsed)
    pipe.send(max(rates))
