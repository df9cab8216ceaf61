"""The optimiser, gradient step and loss that the built-in learners share."""

import math

import torch
import torch._dynamo  # Optimisers need it, and it is slow: here it overlaps the server starting.
from torch import Tensor, nn

import asyncrl


def adam(network: nn.Module, learning_rate: float, weight_decay: float = 0.0) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        network.parameters(), learning_rate, eps=1e-5, weight_decay=weight_decay, fused=True
    )


def reset_settings(optimizer: torch.optim.Optimizer) -> None:
    """Call it after `keep`, which restores a checkpoint's own if it lacks `made_with`."""
    for group in optimizer.param_groups:
        group.update(optimizer.defaults)


def anneal(optimizer: torch.optim.Optimizer, env_steps: int, config: asyncrl.Config) -> None:
    """Set the learning rate on a line from its first value to 0 at `stop.env_steps`."""
    left = max(0.0, 1 - env_steps / (config.stop.env_steps or math.inf))
    for group in optimizer.param_groups:
        group["lr"] = left * optimizer.defaults["lr"]


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_gradient_norm: float) -> None:
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_gradient_norm, foreach=True)
    optimizer.step()


def clipped_loss(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's objective, negated. `log_ratio` is of the policy now to the one that acted."""
    ratio = log_ratio.clamp(max=20).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()
