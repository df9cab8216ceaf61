"""The built-in networks for an observation that is an array."""

import math

import torch
from torch import Tensor, nn

from asyncrl.agents.selfplay.games.spiel import SpielGame

_HEAD_PLANES = 4


class Residual(nn.Module):
    """Convolutions if the observation is (planes, height, width), and dense layers if not.

    It gives logits, and values for two players or features for one.
    """

    def __init__(
        self, shape: tuple[int, ...], moves: int, players: int, width: int, blocks: int
    ) -> None:
        super().__init__()
        self.has_planes = len(shape) == 3
        size = 2 * width
        if self.has_planes:
            self.trunk = nn.Sequential(
                nn.Conv2d(shape[0], width, 3, padding=1),
                nn.ReLU(),
                *(_Block(_convolution(width), _convolution(width)) for _ in range(blocks)),
                nn.Conv2d(width, _HEAD_PLANES, 1),
                nn.Flatten(),
            )
            inputs = _HEAD_PLANES * shape[1] * shape[2]
        else:
            self.trunk = nn.Sequential(
                nn.Linear(math.prod(shape), size),
                nn.ReLU(),
                *(_Block(nn.Linear(size, size), nn.Linear(size, size)) for _ in range(blocks)),
            )
            inputs = size
        self.policy = nn.Linear(inputs, moves)
        self.features = nn.Sequential(nn.Linear(inputs, size), nn.ReLU())
        self.value = nn.Linear(size, 1) if players == 2 else None

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        if self.has_planes:  # On a CPU, convolutions are quicker with the planes as the last axis.
            inputs = observations.float().contiguous(memory_format=torch.channels_last)
        else:
            inputs = observations.float().reshape(len(observations), -1)
        trunk = self.trunk(inputs)
        features = self.features(trunk)
        return self.policy(trunk), self.value(features)[:, 0].tanh() if self.value else features


class _Block(nn.Module):
    """It starts close to the identity, and so needs no normalisation."""

    def __init__(self, first: nn.Module, second: nn.Conv2d | nn.Linear) -> None:
        super().__init__()
        self.first, self.second = first, second
        with torch.no_grad():
            second.weight *= 0.1

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs + self.second(self.first(inputs).relu_())).relu_()


def _convolution(width: int) -> nn.Conv2d:
    layer = nn.Conv2d(width, width, 3, padding=1)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layer


class Plain(nn.Module):
    """For an OpenSpiel game's flat observation: convolutions if it is a board, and dense layers."""

    def __init__(self, game: SpielGame, width: int, layers: int) -> None:
        super().__init__()
        self.shape = game.shape
        size = math.prod(self.shape)
        convolutions: list[nn.Module] = []
        if len(self.shape) == 3 and min(self.shape[1:]) > 3:
            for inputs in [self.shape[0], *[width] * layers][:layers]:
                convolutions += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()]
            size = size // self.shape[0] * width if convolutions else size
        self.planes = nn.Sequential(*convolutions, nn.Flatten())
        self.dense = nn.Sequential(
            nn.Linear(size + 1, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, game.moves + 1),
        )

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        board = inputs[:, :-1].unflatten(1, self.shape)
        player = inputs[:, -1:]
        outputs = self.dense(torch.cat([self.planes(board), 2 * player - 1], 1))
        return outputs[:, 1:], outputs[:, 0].tanh()
