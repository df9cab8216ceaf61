"""PPO's `[settings]`. docs/agents/ppo.md describes them."""

from dataclasses import dataclass

from asyncrl.agents.parts.ranges import Count, Fraction, Positive, Size, Weight


@dataclass
class Settings:
    unroll: Size = 32
    batch_size: Size = 2048
    minibatch_size: Size = 256
    epochs: Size = 5
    learning_rate: Positive | None = None
    anneal: bool = False
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    clip: Positive = 0.2
    entropy_weight: Weight | None = None
    value_weight: Weight = 0.5
    max_gradient_norm: Positive = 0.5
    max_lag: Count = 4
    hidden: tuple[Size, ...] = (64, 64)
    normalise_observations: bool = True
