"""DQN's `[settings]`. docs/agents/dqn.md describes them."""

from dataclasses import dataclass

from asyncrl.agents.parts.ranges import Fraction, Positive, Size, Weight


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

    def __post_init__(self) -> None:
        if self.min_size > self.capacity:
            raise ValueError(f"min_size {self.min_size} is over capacity {self.capacity}")
