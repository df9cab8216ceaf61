"""The optimiser, the gradient step, the loss and the advantages that the learners share."""

import math

import numpy as np
import torch
import torch._dynamo  # Optimisers need it, and it is slow: here it overlaps the server starting.
from numpy.typing import NDArray
from torch import Tensor, nn

import asyncrl

Floats = NDArray[np.float32]


def adam(network: nn.Module, learning_rate: float, weight_decay: float = 0.0) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        network.parameters(), learning_rate, eps=1e-5, weight_decay=weight_decay, fused=True
    )


def reset_settings(optimizer: torch.optim.Optimizer) -> None:
    """Give the optimiser its own settings again, after `keep` has restored an old checkpoint's.

    This matters for checkpoints without `made_with`.
    """
    for group in optimizer.param_groups:
        group.update(optimizer.defaults)


def anneal(optimizer: torch.optim.Optimizer, env_steps: int, config: asyncrl.Config) -> None:
    """Lower the learning rate linearly, from its first value to 0 at `stop.env_steps`."""
    left = max(0.0, 1 - env_steps / (config.stop.env_steps or math.inf))
    for group in optimizer.param_groups:
        group["lr"] = left * optimizer.defaults["lr"]


def descend(optimizer: torch.optim.Optimizer, loss: Tensor, max_gradient_norm: float) -> None:
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_gradient_norm, foreach=True)
    optimizer.step()


def clipped_loss(log_ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's objective, negated. `log_ratio` is log(new probability / old probability)."""
    ratio = log_ratio.clamp(max=20).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages).mean()


def advantages(
    rewards: Floats,
    values: Floats,
    terminated: NDArray[np.bool],
    cut: NDArray[np.bool],
    cut_values: Floats,
    gamma: float | Floats,
    gae_lambda: float,
) -> Floats:
    """Generalised advantage estimates. The arrays are (unrolls, steps).

    Each unroll ends with a terminated or a cut step. `cut_values` has, in row order, the value of
    the observation that followed each cut step. `gamma` may be a discount for each step.
    """
    next_values = np.roll(values, -1, axis=1)
    next_values[cut] = cut_values
    next_values[terminated] = 0
    result = rewards + gamma * next_values - values
    carried = gamma * gae_lambda * ~(terminated | cut)
    # A(t) = δ(t) + carried(t) · A(t + 1). Each round doubles how far ahead the sums reach.
    reach = 1
    while reach < result.shape[1] and carried.any():
        result[:, :-reach] += carried[:, :-reach] * result[:, reach:]
        carried[:, :-reach] *= carried[:, reach:]
        reach *= 2
    return result
