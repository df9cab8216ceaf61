"""Self-attention over sets of varying size."""

import math

import torch
from torch import Tensor, nn

_HEADS = 4
_SLOPE = 2.0


class SetEncoder(nn.Module):
    """(sets, members, features) to (sets, members, width). `present` is False for padding."""

    def __init__(self, features: int, width: int, layers: int) -> None:
        super().__init__()
        if width % _HEADS:
            raise ValueError(f"the width {width} must be a multiple of {_HEADS}")
        self.embed = nn.Sequential(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(_Block(width) for _ in range(layers))

    def forward(self, members: Tensor, present: Tensor, distances: Tensor | None = None) -> Tensor:
        """Given `distances`, each head favours nearby points by a different amount."""
        tokens = self.embed(members)
        mask = present[:, None, None, :]
        if distances is not None:
            slopes = torch.arange(_HEADS, device=distances.device)[:, None, None] ** 2 * _SLOPE
            mask = (torch.where(mask, 0, -math.inf) - slopes * distances[:, None]).to(tokens.dtype)
        for block in self.blocks:
            tokens = block(tokens, mask)
        return tokens


def distances_between(points: Tensor) -> Tensor:
    """(sets, members, 2) to (sets, members, members)."""
    x, y = points.unbind(2)
    return ((x[:, :, None] - x[:, None]).square() + (y[:, :, None] - y[:, None]).square()).sqrt()


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        query, key, value = (
            self.project(tokens).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        tokens = tokens + self.merge(attended.transpose(1, 2).flatten(2))
        return tokens + self.mix(tokens)
