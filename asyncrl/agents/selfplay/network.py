"""Self-play's networks, which give policy logits and a value, and what it puts on the server."""

import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.parts.attention import SetEncoder
from asyncrl.agents.selfplay import tsp
from asyncrl.agents.selfplay.board import BoardGame
from asyncrl.agents.selfplay.settings import Settings


class TourNetwork(nn.Module):
    """The value compares the allowance with a guess at the rest of the tour's length."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.encoder = SetEncoder(8, settings.width, settings.layers)
        self.policy = nn.Linear(settings.width, 1)
        self.legs = nn.Linear(settings.width, 1)

    def forward(self, points: Tensor, counts: Tensor, allowance: Tensor) -> tuple[Tensor, Tensor]:
        """`points` is (rows, places, 2): this city, the first, then those left, and padding."""
        places = torch.arange(points.shape[1], device=points.device)
        present = places < counts[:, None]
        offsets = [3 * (points - points[:, end, None]) for end in (0, 1)]
        distances = [offset.norm(dim=2, keepdim=True) for offset in offsets]
        ends = (places[:, None] == places[:2]).expand(len(points), -1, -1)
        tokens = self.encoder(torch.cat([*offsets, *distances, ends], 2), present)
        logits = self.policy(tokens).squeeze(2).masked_fill(~present, -1e4)[:, 2:]
        rest = ((0.3 + 0.1 * self.legs(tokens).squeeze(2)) * present).sum(1)
        return logits, torch.tanh(3 * (allowance - rest))


class BoardNetwork(nn.Module):
    """Convolutions if the observation is planes of a board, and dense layers if not."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        game, width = BoardGame(settings), settings.width
        self.shape = game.game.observation_tensor_shape()
        size = game.game.observation_tensor_size()
        layers: list[nn.Module] = []
        if len(self.shape) == 3 and min(self.shape[1:]) > 3:
            for inputs in [self.shape[0], *[width] * settings.layers][: settings.layers]:
                layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()]
            size = size // self.shape[0] * width if layers else size
        self.planes = nn.Sequential(*layers, nn.Flatten())
        self.dense = nn.Sequential(
            nn.Linear(size + 1, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, 2 * width),
            nn.ReLU(),
            nn.Linear(2 * width, game.actions + 1),
        )

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        board, player = inputs[:, :-1].unflatten(1, self.shape), inputs[:, -1:]
        outputs = self.dense(torch.cat([self.planes(board), 2 * player - 1], 1))
        return outputs[:, 1:], outputs[:, 0].tanh()


def network_for(settings: Settings) -> nn.Module:
    return TourNetwork(settings) if settings.game == "tsp" else BoardNetwork(settings)


def setup(server: asyncrl.Server, config: asyncrl.Config) -> None:
    settings: Settings = config.settings
    network = network_for(settings)
    for key in ("newcomer", "best"):
        if settings.game == "tsp":
            server.bind(key, config.served(network), collate=tsp.collate, split=tsp.split)
        else:
            server.bind(key, config.served(network))
    server.add_replay("positions", asyncrl.Replay(settings.capacity, alpha=0, seed=config.seed))
