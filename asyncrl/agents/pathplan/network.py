"""The attention policy, and what path planning puts on the server."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.nn.attention import SetEncoder, distances_between
from asyncrl.agents.pathplan.settings import Settings
from asyncrl.agents.pathplan.views import count_features
from asyncrl.agents.spaces.observations import pad


class Network(nn.Module):
    """A pointer network: the robot's node goes through an LSTM, and attends to the next node."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        width = settings.width
        self._is_local = settings.view == "local"
        self.encoder = SetEncoder(count_features(settings), width, settings.layers)
        self.lstm = nn.LSTMCell(2 * width, width)
        self.query = nn.Linear(3 * width, width)
        self.value = nn.Sequential(nn.Linear(3 * width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(
        self, nodes: Tensor, counts: Tensor, at: Tensor, allowed: Tensor, memory: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each node's log-probability, the value, and the LSTM's next state."""
        present = torch.arange(nodes.shape[1], device=nodes.device) < counts[:, None]
        distances = distances_between(nodes[:, :, :2] / 2) if self._is_local else None
        tokens = self.encoder(nodes, present, distances)
        mean = (tokens * present[..., None]).sum(1) / counts[:, None]
        context = torch.cat([tokens[torch.arange(len(at), device=at.device), at], mean], 1)
        output, cell = self.lstm(context, memory.unbind(1))
        context = torch.cat([context, output], 1)
        scores = (tokens @ self.query(context)[..., None]).squeeze(2) / tokens.shape[2] ** 0.5
        logits = (10 * (scores / 10).tanh()).float().masked_fill(~allowed, -1e9)
        return logits.log_softmax(1), self.value(context).squeeze(1), torch.stack([output, cell], 1)


def collate(calls: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    nodes, at, allowed, memory = zip(*calls, strict=True)
    counts = np.array([len(graph) for graph in nodes])
    return pad(nodes), counts, np.array(at), pad(allowed), np.array(memory)


def split(output: Any, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    rows = zip(*(part.float().numpy() for part in output), calls, strict=True)
    return [(row[: len(call[0])], float(value), memory) for row, value, memory, call in rows]


def setup(server: asyncrl.Server, config: asyncrl.Config) -> None:
    def save_picture(number: int, png: bytes) -> None:
        """The server saves them, since remote workers cannot reach the run's folder."""
        if config.run_dir:
            (folder := config.run_dir / "pictures").mkdir(exist_ok=True)
            (folder / f"{number:08d}.png").write_bytes(png)

    server.bind("policy", config.served(Network(config.settings)), collate=collate, split=split)
    server.expose("save_picture", save_picture)
