"""The value head of a duel, which sees both players' states.

The head is antisymmetric: with the players swapped, a win is as likely as a loss was. So it cannot
learn that the searching side always wins, and each game teaches it both a win and a loss. It also
estimates each side's final score, which is a finer target than the result of ±1.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_FIRST_SHARPNESS = 1.5  # a logarithm


class Prediction(NamedTuple):
    logits: Tensor
    odds: Tensor
    """The logarithm of the odds that the first of the two states wins."""
    scores: Tensor
    """(rows, 2): a guess at each side's final score, as `standardised` gives it."""


class DuelNetwork(nn.Module):
    centre: Tensor
    spread: Tensor

    def __init__(self, network: nn.Module, features: int, width: int, scores: Tensor) -> None:
        """`network` gives logits and `features` features. `scores` are those of random games.

        If `network.guesses_score`, its first feature is an estimate of the score, in the game's own
        units.
        """
        super().__init__()
        self.network = network
        self.register_buffer("centre", scores.mean())
        self.register_buffer("spread", scores.std() if scores.std() else torch.tensor(1.0))
        has_guess = getattr(network, "guesses_score", False)
        self.score = None if has_guess else nn.Linear(features, 1)
        self.doubt = nn.Linear(features, 1)
        nn.init.zeros_(self.doubt.weight)
        self.rest = nn.Sequential(
            nn.Linear(2 * features + 1, width), nn.ReLU(), nn.Linear(width, 1, bias=False)
        )

    def forward(self, own: Any, other: Any, is_first: Tensor) -> tuple[Tensor, Tensor]:
        logits, odds, _ = self.predict(own, other, is_first)
        return logits, (odds / 2).tanh()

    def alone(self, own: Any) -> tuple[Tensor, Tensor]:
        """The logits and the features, for which no opponent is needed."""
        return self.network(own)

    def scored(self, own: Any) -> tuple[Tensor, Tensor]:
        """The logits, and the score that it expects in the game's units, for a game with chance."""
        logits, features = self.network(own)
        return logits, self.centre + self.spread * self._guess(features.float())

    def predict(self, own: Any, other: Any, is_first: Tensor) -> Prediction:
        logits, sides = self._read_both(own, other)
        scores = self._guess(sides)
        if self.score is None:
            sides = torch.cat([scores[:, :, None], sides[:, :, 1:]], 2)
        begins = torch.stack([is_first, 1 - is_first], 1)[:, :, None]
        rest = self.rest(torch.cat([sides, sides - sides.flip(1), begins], 2))[:, :, 0]
        sharpness = (_FIRST_SHARPNESS - self.doubt(sides).sum((1, 2))).clamp(max=5).exp()
        merits = sharpness[:, None] * scores + rest
        return Prediction(logits, merits[:, 0] - merits[:, 1], scores)

    def _guess(self, features: Tensor) -> Tensor:
        """The final score, as `standardised` gives it."""
        if self.score is None:
            return self.standardised(features[..., 0])
        return self.score(features)[..., 0].float()

    def _read_both(self, own: Any, other: Any) -> tuple[Tensor, Tensor]:
        """The logits of `own`, and the features as (rows, 2, features)."""
        if isinstance(own, Tensor) and not hasattr(self.network, "collate"):  # One pass is cheaper.
            logits, features = self.network(torch.cat([own, other]))
            return logits[: len(own)], torch.stack(features.chunk(2), 1).float()
        logits, features = self.network(own)
        return logits, torch.stack([features, self.network(other)[1]], 1).float()

    def standardised(self, scores: Tensor) -> Tensor:
        return (scores - self.centre) / self.spread
