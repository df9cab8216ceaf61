"""DQN's `[settings]`. docs/agents/dqn.md describes them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import asyncrl
from asyncrl.agents.settings import Fraction, Positive, Size, Weight
from asyncrl.agents.spaces.observations import NO_VECTOR, has_only_images


@dataclass
class Settings:
    capacity: Size = 100_000
    min_size: Size = 2000
    samples_per_insert: Positive | None = 8.0
    alpha: Weight = 0.6
    beta: Weight = 0.4
    batch_size: Size = 128
    learning_rate: Positive = 5e-4
    gamma: Fraction = 0.99
    n_step: Size = 3
    target_every: Size = 100
    publish_every: Size = 10
    max_gradient_norm: Positive = 10.0
    epsilon: Fraction = 0.4
    epsilon_spread: Weight = 7.0
    unroll: Size = 50
    hidden: tuple[Size, ...] = (128, 128)
    epsilon_over: Literal["worker", "run"] = "run"
    network: str | None = None
    network_kwargs: dict[str, Any] = field(default_factory=dict)
    masks: bool = True
    candidates: str | None = None
    elapsed: str | None = None

    def __post_init__(self) -> None:
        if self.min_size > self.capacity:
            raise ValueError(f"min_size {self.min_size} is over capacity {self.capacity}")

    def ineffective(self, config: asyncrl.Config) -> Iterator[tuple[str, str]]:
        if not self.alpha:
            yield "settings.beta", "settings.alpha is 0, so all steps have the same weight"
        if not self.gamma:
            yield "settings.n_step", "settings.gamma is 0"
        if self.epsilon in (0, 1):
            yield "settings.epsilon_spread", f"settings.epsilon is {self.epsilon:g}"
        workers = config.rollout.workers if self.epsilon_over == "run" else 1
        if config.rollout.concurrency == 1 and workers <= 1:
            yield "settings.epsilon_spread", "a worker has one actor; raise rollout.concurrency"
        if self.network:
            return
        yield "settings.network_kwargs", "there is no settings.network"
        if self.hidden != Settings.hidden and not self.candidates and has_only_images(config):
            yield "settings.hidden", NO_VECTOR
