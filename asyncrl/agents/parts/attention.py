"""Self-attention over sets of varying size."""

from torch import Tensor, nn

_HEADS = 4


class SetEncoder(nn.Module):
    """(sets, members, features) to (sets, members, width). `present` is False for padding."""

    def __init__(self, features: int, width: int, layers: int) -> None:
        super().__init__()
        if width % _HEADS:
            raise ValueError(f"the width {width} must be a multiple of {_HEADS}")
        self.embed = nn.Sequential(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(_Block(width) for _ in range(layers))

    def forward(self, members: Tensor, present: Tensor) -> Tensor:
        tokens = self.embed(members)
        for block in self.blocks:
            tokens = block(tokens, present[:, None, None, :])
        return tokens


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
        heard = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        tokens = tokens + self.merge(heard.transpose(1, 2).flatten(2))
        return tokens + self.mix(tokens)
