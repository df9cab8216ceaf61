"""Path planning's `[settings]`. docs/agents/pathplan.md describes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

import asyncrl
from asyncrl.agents.settings import Count, Fraction, Positive, Size, Weight

Nodes = Annotated[int, Meta(ge=3)]


@dataclass
class Settings:
    task: Literal["quick", "published"] = "quick"
    view: Literal["whole", "local"] = "local"
    eigenvectors: Count = 0
    nodes: tuple[Nodes, Nodes] = (30, 50)
    budget: tuple[Positive, Positive] = (3.0, 5.0)
    interval: tuple[Positive, Positive] = (0.15, 0.25)
    neighbours: Size = 6
    grid: Size = 12
    episodes_per_batch: Size = 32
    picture_every: Count = 1000
    minibatch_size: Size = 128
    epochs: Size = 2
    learning_rate: Positive = 1e-3
    anneal: bool = False
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.8
    clip: Positive = 0.2
    entropy_weight: Weight = 0.01
    value_weight: Weight = 0.5
    max_gradient_norm: Positive = 0.5
    width: Size = 32
    layers: Count = 1

    def __post_init__(self) -> None:
        for name in ("nodes", "budget", "interval"):
            if (pair := getattr(self, name))[0] > pair[1]:
                raise ValueError(f"{name} is [lowest, highest], not {list(pair)}")

    def ineffective(self, config: asyncrl.Config) -> Iterator[tuple[str, str]]:
        yield "env", "pathplan makes its own maps"
        if not config.stop.env_steps:
            yield "settings.anneal", "the schedule has no end; set stop.env_steps"
        if not self.gamma:
            yield "settings.gae_lambda", "settings.gamma is 0"
