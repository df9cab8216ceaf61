"""EfficientZero's `[settings]`. docs/agents/efficientzero.md describes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import asyncrl
from asyncrl.agents.settings import Count, Fraction, Positive, Size, Weight

END_OF_PLAY = "end_of_play"


@dataclass
class Settings:
    total_updates: Size = 100_000
    total_steps: Size | None = None
    last_updates: Count = 20_000
    longest_episode: Size | None = None
    temperature_by: Literal["episode", "move"] = "move"
    first_priority: Literal["error", "highest"] = "highest"
    batch_size: Size = 256
    unroll: Size = 5
    td_steps: Size = 5
    prefix_horizon: Size = 5
    gamma: Fraction = 0.997
    simulations: Size = 50
    reanalysed_share: Fraction = 0.99
    value_from_search: bool = False
    target_every: Size = 200
    publish_every: Size = 100
    capacity: Size = 110_000
    min_size: Size = 2000
    samples_per_insert: Positive = 256.0
    alpha: Positive = 0.6
    beta: Fraction = 0.4
    segment: Size = 400
    queue: Size = 8
    slice_size: Size = 256
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: Positive = 1e-3
    weight_decay: Weight = 1e-4
    max_gradient_norm: Positive = 5.0
    policy_weight: Weight = 1.0
    prefix_weight: Weight = 1.0
    value_weight: Weight = 0.25
    consistency_weight: Weight = 2.0
    frames: Size = 1
    masks: bool = True
    clip_rewards: bool = False
    life_ends_game: bool = False
    shift: Count = 0
    support: Size = 300
    width: Size = 64
    lstm_width: Size = 512
    projection_width: Size = 1024

    def __post_init__(self) -> None:
        if self.min_size > self.capacity:
            raise ValueError(f"min_size {self.min_size} is over capacity {self.capacity}")
        if self.total_steps and self.total_steps < self.min_size:
            raise ValueError(f"total_steps {self.total_steps} is under min_size {self.min_size}")

    @property
    def window(self) -> tuple[int, int]:
        """The steps before and after a sampled one that its targets need."""
        return self.frames - 1, self.unroll + self.td_steps

    def ineffective(self, config: asyncrl.Config) -> Iterator[tuple[str, str]]:
        if not self.total_steps:
            yield "settings.last_updates", "there is no settings.total_steps"
        elif config.stop.env_steps and config.stop.env_steps <= self.total_steps:
            yield "settings.total_steps", "stop.env_steps ends the run before the last updates"
        if not self.consistency_weight:
            yield "settings.projection_width", "settings.consistency_weight is 0"
