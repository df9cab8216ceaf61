"""The optimiser, the gradient step, the loss and the advantages that the learners share."""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch._dynamo  # Optimisers need it, and it is slow: here it overlaps the server starting.
from numpy.typing import NDArray
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.nn.ranks import ALONE, Ranks, Shard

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


def descend(
    optimizer: torch.optim.Optimizer,
    loss: Tensor,
    max_gradient_norm: float,
    ranks: Ranks = ALONE,
    rows: int = 1,
) -> None:
    """One step on all ranks' rows. `loss` is the mean over this rank's."""
    parameters = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    if ranks.count == 1:
        loss.backward()
    else:
        (rows * loss).backward()
        ranks.merge_gradients(parameters, rows)
    nn.utils.clip_grad_norm_(parameters, max_gradient_norm, foreach=True)
    optimizer.step()


def dealt(
    shard: Shard, count: int, rng: np.random.Generator, device: torch.device
) -> Iterator[tuple[Tensor, bool]]:
    """For each of `count` minibatches, the indices of this rank's rows, and `is_stand_in`.

    In a minibatch without any of this rank's rows, its first row stands in, and must not count.

    Each run of `count` rows is dealt to the minibatches at random. So the minibatches are the same
    however the rows are shared out, and each takes about as many rows of every rank.
    """
    runs = np.tile(np.arange(count, dtype=np.min_scalar_type(count)), (-(-shard.total // count), 1))
    places = shard.of(rng.permuted(runs, axis=1).ravel())
    order = torch.from_numpy(places.argsort(kind="stable")).to(device)
    for rows in order.split(np.bincount(places, minlength=count).tolist()):
        yield (rows, False) if len(rows) else (rows.new_zeros(1), True)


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
