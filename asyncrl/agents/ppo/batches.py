"""A key's unroll as one batch, with its targets, and the ways to go through it in parts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import asyncrl
from asyncrl.agents.nn.losses import advantages
from asyncrl.agents.nn.own_network import OwnEncoder
from asyncrl.agents.nn.policies import Rows
from asyncrl.agents.ppo.network import Network, Sequences
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.ppo.unrolls import Unroll

_ROWS_AT_ONCE = 2048

Part = tuple[Tensor, Sequences | None]
"""The numbers of some rows, and with a memory how they follow each other."""


class Stretches(NamedTuple):
    """Sequences of rows, each with the memory's state at its start."""

    rows: NDArray[np.intp]
    """(sequences, longest), with -1 after a sequence's end."""
    states: NDArray[np.float32]

    def parts(self, order: NDArray[Any], size: int, device: torch.device) -> Iterator[Part]:
        """Whole sequences in this order, about `size` rows at a time."""
        lengths = (self.rows[order] >= 0).sum(1)
        count = max(1, lengths.sum() // size)
        shares = (lengths.cumsum() - lengths) * count // lengths.sum()
        for share in np.unique(shares):
            chosen, longest = order[shares == share], int(lengths[shares == share].max())
            grid = self.rows[chosen, :longest].ravel()
            places = np.flatnonzero(grid >= 0)
            rows, *on_device = asyncrl.to_torch((grid[places], self.states[chosen], places), device)
            yield rows, Sequences(on_device[0], on_device[1], longest)


class Batch(NamedTuple):
    """The tensors have a row for each step."""

    features: Rows
    masks: Tensor | None
    actions: Tensor
    log_probabilities: Tensor
    """Under the version that chose each action."""
    advantages: Tensor
    returns: Tensor
    stretches: Stretches | None
    explained_variance: float

    def minibatches(self, size: int) -> Iterator[Part]:
        """One pass, in a random order."""
        device, steps = self.actions.device, len(self.actions)
        if self.stretches:
            order = torch.randperm(len(self.stretches.rows)).numpy()
            yield from self.stretches.parts(order, size, device)
        else:
            count = max(1, round(steps / size))
            for rows in torch.randperm(steps, device=device).tensor_split(count):
                yield rows, None


@torch.no_grad()
def prepare(network: Network, unroll: Unroll, settings: Settings, device: torch.device) -> Batch:
    """Bring the normalisers up to date, and work out the targets with today's critic.

    A sequence that has not terminated is *cut*. The value of what followed stands for the rest.
    """
    steps = unroll.steps
    lasts = unroll.lengths.cumsum() - 1
    is_cut = ~unroll.terminated[lasts]
    pairs = zip(unroll.features, unroll.last_features, strict=True)
    columns = [np.concatenate([of_steps, last[is_cut]]) for of_steps, last in pairs]
    features = Rows(columns, network.encoder, device)
    if network.encoder.moments is not None:
        network.encoder.moments.update(features[:steps][0])
    elif isinstance(network.encoder, OwnEncoder) and steps > 1 and [*network.encoder.buffers()]:
        network.encoder.update_statistics(features[: min(steps, _ROWS_AT_ONCE)])

    all_values = _values(network, features, _stretches_of(unroll, is_cut), device)
    values = all_values[:steps]
    cut = np.zeros(steps, bool)
    cut[lasts[is_cut]] = True
    rewards = unroll.rewards.clip(-1, 1) if settings.clip_rewards else unroll.rewards
    estimates = advantages(
        rewards[None],
        values[None],
        unroll.terminated[None],
        cut[None],
        all_values[steps:],
        settings.gamma,
        settings.gae_lambda,
    )[0]
    returns = estimates + values
    spread, unexplained = returns.var(), estimates.var()
    normalised = (estimates - estimates.mean()) / (np.sqrt(unexplained) + 1e-8)

    arrays = unroll.masks, unroll.actions, unroll.log_probabilities, normalised, returns
    masks, actions, log_probabilities, advantage, targets = asyncrl.to_torch(arrays, device)
    network.returns.update(targets)
    return Batch(
        features,
        masks,
        actions,
        log_probabilities,
        advantage,
        network.returns(targets),
        _stretches_of(unroll, is_cut=np.zeros_like(is_cut)),
        float(1 - unexplained / spread if spread else np.nan),
    )


def _stretches_of(unroll: Unroll, is_cut: NDArray[np.bool]) -> Stretches | None:
    """What was seen after a cut is valued with the memory that the sequence left."""
    if unroll.states is None:
        return None
    lengths = unroll.lengths
    rows = np.full((len(lengths), lengths.max() + 1), -1)
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = np.arange(unroll.steps)
    rows[is_cut, lengths[is_cut]] = unroll.steps + np.arange(is_cut.sum())
    return Stretches(rows, unroll.states)


def _values(
    network: Network, features: Rows, stretches: Stretches | None, device: torch.device
) -> NDArray[Any]:
    """Of every row, in the rewards' own scale."""
    parts: Iterator[tuple[Any, Sequences | None]]
    if stretches:
        parts = stretches.parts(np.arange(len(stretches.rows)), _ROWS_AT_ONCE, device)
    else:
        firsts = range(0, features.count, _ROWS_AT_ONCE)
        parts = ((slice(first, first + _ROWS_AT_ONCE), None) for first in firsts)
    values = torch.empty(features.count, device=device)
    for rows, sequences in parts:
        values[rows] = network.values(network.encode(features[rows], sequences))
    return (values * network.returns.deviation + network.returns.mean).cpu().numpy()
