"""The attention networks for tours."""

import torch
from torch import Tensor, nn

from asyncrl.agents.nn.attention import SetEncoder, distances_between

_LEAST_LOGIT = -1e4
_FAR = 2.0  # more than any distance in the unit square


class TourValue(nn.Module):
    """For a length to beat. The value compares the allowance with a guess at the rest's length."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.encoder = SetEncoder(8, width, layers)
        self.policy = nn.Linear(width, 1)
        self.legs = nn.Linear(width, 1)

    def forward(self, points: Tensor, counts: Tensor, allowance: Tensor) -> tuple[Tensor, Tensor]:
        present = torch.arange(points.shape[1], device=points.device) < counts[:, None]
        tokens = self.encoder(_seen_from_both_ends(points), present)
        logits = self.policy(tokens).squeeze(2).masked_fill(~present, _LEAST_LOGIT)[:, 2:]
        rest = ((0.3 + 0.1 * self.legs(tokens).squeeze(2)) * present).sum(1)
        return logits, torch.tanh(3 * (allowance - rest))


class TourFeatures(nn.Module):
    """For a duel. The features are a guess at the score, and the share of the cities left."""

    guesses_score = True

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.encoder = SetEncoder(10, width, layers)
        self.heads = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        points = observations[:, :, :2]
        present = observations[:, :, 2] > 0
        distances = distances_between(points)
        itself = torch.eye(points.shape[1], dtype=torch.bool, device=points.device)
        to_others = distances.masked_fill(itself | ~present[:, None], _FAR)
        nearest = to_others.amin(2, keepdim=True)
        closeness = (-5 * to_others).exp().sum(2, keepdim=True)
        inputs = torch.cat([_seen_from_both_ends(points), 6 * nearest, closeness / 2], 2)
        logits, legs = self.heads(self.encoder(inputs, present, distances)).unbind(2)
        rest = ((0.25 + 0.2 * legs) * present).sum(1)
        features = [-(observations[:, 0, 3] + rest), 4 * present.float().mean(1)]
        return (3 * logits).masked_fill(~present, _LEAST_LOGIT)[:, 2:], torch.stack(features, 1)


def _seen_from_both_ends(points: Tensor) -> Tensor:
    """`points` is (rows, places, 2): this city, the first, then those left, and padding."""
    places = torch.arange(points.shape[1], device=points.device)
    offsets = [3 * (points - points[:, end, None]) for end in (0, 1)]
    distances = [offset.norm(dim=2, keepdim=True) for offset in offsets]
    ends = (places[:, None] == places[:2]).expand(len(points), -1, -1)
    return torch.cat([*offsets, *distances, ends], 2)
