"""PPO's `[settings]`. docs/agents/ppo.md describes them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import asyncrl
from asyncrl.agents.ppo.past import SUFFIX
from asyncrl.agents.settings import Count, Fraction, Positive, Size, Weight
from asyncrl.agents.spaces.observations import NO_VECTOR, has_only_images

HEADS = 4
"""Of each layer of a transformer."""


@dataclass
class Settings:
    unroll: Size = 32
    batch_size: Size = 2048
    minibatch_size: Size = 256
    epochs: Size = 5
    learning_rate: Weight | None = None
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
    max_kl: Positive | None = None
    clip_rewards: bool = False
    end_on_life_loss: bool = False
    network: str | None = None
    network_kwargs: dict[str, Any] = field(default_factory=dict)
    masks: bool = True
    memory: Literal["none", "lstm", "gru", "transformer"] = "none"
    memory_size: Size = 64
    policies: dict[str, list[str | int]] = field(default_factory=dict)
    candidates: str | None = None
    elapsed: str | None = None
    critic_only: tuple[str, ...] = ()
    past_opponents: Fraction = 0.0
    past_every: Size = 50
    memory_window: Size = 128
    memory_layers: Size = 2
    memory_max_bytes: Size | None = None

    def __post_init__(self) -> None:
        if self.memory == "transformer" and self.memory_size % HEADS:
            raise ValueError(
                f"memory_size must be a multiple of {HEADS} for a transformer, "
                f"not {self.memory_size}"
            )
        for key in self.critic_only:
            if key == self.candidates or (key == "action_mask" and self.masks):
                raise ValueError(f"critic_only names {key!r}, which the actor needs for its choice")
        if self.past_opponents and (taken := [k for k in self.policies if k.endswith(SUFFIX)]):
            raise ValueError(
                f"rename policies.{taken[0]}: {SUFFIX!r} ends the keys of past opponents"
            )
        listed = [str(agent) for agents in self.policies.values() for agent in agents]
        for key, agents in self.policies.items():
            if not agents:
                raise ValueError(f"policies.{key} lists no agent")
            if twice := [agent for agent in agents if listed.count(str(agent)) > 1]:
                raise ValueError(f"policies lists the agent {twice[0]!r} more than once")

    def ineffective(self, config: asyncrl.Config) -> Iterator[tuple[str, str]]:
        if not config.stop.env_steps:
            yield "settings.anneal", "the schedule has no end; set stop.env_steps"
        if not self.gamma:
            yield "settings.gae_lambda", "settings.gamma is 0"
        if self.memory == "none":
            yield "settings.memory_size", 'settings.memory is "none"'
        if self.memory != "transformer":
            for name in ("window", "layers", "max_bytes"):
                yield f"settings.memory_{name}", 'settings.memory is not "transformer"'
        if not self.past_opponents:
            yield "settings.past_every", "settings.past_opponents is 0"
        if self.network:
            if not self.critic_only:
                yield "settings.normalise_observations", "settings.network gets them as they are"
            return
        yield "settings.network_kwargs", "there is no settings.network"
        shapes_vectors = self.hidden != Settings.hidden or not self.normalise_observations
        if shapes_vectors and not self.candidates and has_only_images(config):
            yield "settings.hidden", NO_VECTOR
            yield "settings.normalise_observations", NO_VECTOR
