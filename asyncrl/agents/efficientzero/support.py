"""Numbers as distributions over the integers from −support to support, after squashing."""

import torch
from torch import Tensor

_SLOPE = 0.001


def two_hot(numbers: Tensor, support: int) -> Tensor:
    squashed = numbers.sign() * ((numbers.abs() + 1).sqrt() - 1) + _SLOPE * numbers
    atoms = torch.arange(-support, support + 1, device=numbers.device)
    return (1 - (squashed.clamp(-support, support)[..., None] - atoms).abs()).clamp(min=0)


def number_of(logits: Tensor) -> Tensor:
    """The inverse of `two_hot`, for logits. Written so that it loses no digits near 0."""
    support = logits.shape[-1] // 2
    atoms = torch.arange(-support, support + 1, device=logits.device)
    squashed = (logits.float().softmax(-1) * atoms).sum(-1)
    size, rise = squashed.abs(), 1 + 2 * _SLOPE
    root = 2 * size / (rise + (rise**2 + 4 * _SLOPE * size).sqrt())  # √(|x| + 1) − 1
    return squashed.sign() * root * (root + 2)
