"""Turning an unroll into a training batch with advantages, and cutting it into minibatches."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import asyncrl
from asyncrl.agents.nn.encoders import Encoded
from asyncrl.agents.nn.losses import advantages
from asyncrl.agents.nn.policies import Rows
from asyncrl.agents.ppo.network import Network, Sequences
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.ppo.unrolls import Unroll

_ROWS_AT_ONCE = 2048

Part = tuple[Tensor, Sequences | None]
"""A minibatch: its rows' indices, and with a memory, the sequences that they form."""


class Stretches(NamedTuple):
    """A batch's sequences, for a network with a memory. Each has the state at its start."""

    rows: NDArray[np.intp]
    """Row indices, of shape (sequences, longest), with -1 after a sequence's end."""
    states: NDArray[np.float32]

    def parts(self, order: NDArray[Any], size: int, device: torch.device) -> Iterator[Part]:
        """Yield minibatches of whole sequences, in this order, with about `size` rows each."""
        lengths = (self.rows[order] >= 0).sum(1)
        count = max(1, lengths.sum() // size)
        shares = (lengths.cumsum() - lengths) * count // lengths.sum()
        for share in np.unique(shares):
            chosen = order[shares == share]
            longest = int(lengths[shares == share].max())
            grid = self.rows[chosen, :longest].ravel()
            places = np.flatnonzero(grid >= 0)
            arrays = grid[places], self.states[chosen], places
            rows, states, on_grid = asyncrl.to_torch(arrays, device)
            yield rows, Sequences(states, on_grid, longest)


class Observed:
    """A batch's features, split between the actor's encoder and the critic's own."""

    def __init__(self, network: Network, columns: list[Any], device: torch.device) -> None:
        self._network = network
        self._of_critic = None
        if encoder := network.critic_encoder:
            first = len(columns) - encoder.reader.columns
            self._of_critic = Rows(columns[first:], encoder, device)
            columns = columns[:first]
        self.of_actor = Rows(columns, network.encoder, device)

    def update_statistics(self, steps: int) -> None:
        self._network.encoder.update_statistics(self.of_actor, steps)
        if encoder := self._network.critic_encoder:
            encoder.update_statistics(self._of_critic, steps)

    def run(self, rows: Tensor | slice, sequences: Sequences | None) -> tuple[Encoded, Tensor]:
        """The encoded rows, and their normalised values."""
        encoded = self._network.encode(self.of_actor[rows], sequences)
        critic_inputs = () if self._of_critic is None else self._of_critic[rows]
        return encoded, self._network.values(encoded, critic_inputs)


class Batch(NamedTuple):
    """The tensors have a row for each step."""

    observed: Observed
    masks: Tensor | None
    actions: Tensor
    log_probabilities: Tensor
    """The log-probability of each action, under the version that chose it."""
    advantages: Tensor
    returns: Tensor
    stretches: Stretches | None
    explained_variance: float

    def minibatches(self, size: int) -> Iterator[Part]:
        """One epoch, in a random order."""
        device = self.actions.device
        steps = len(self.actions)
        if self.stretches:
            order = torch.randperm(len(self.stretches.rows)).numpy()
            yield from self.stretches.parts(order, size, device)
        else:
            count = max(1, round(steps / size))
            for rows in torch.randperm(steps, device=device).tensor_split(count):
                yield rows, None


@torch.no_grad()
def prepare(network: Network, unroll: Unroll, settings: Settings, device: torch.device) -> Batch:
    """Update the normalisers, and compute advantages and returns with the current critic.

    A sequence that has not terminated is *cut*, and bootstraps from the observation that followed
    it.
    """
    steps = unroll.steps
    lasts = unroll.lengths.cumsum() - 1
    is_cut = ~unroll.terminated[lasts]
    pairs = zip(unroll.features, unroll.last_features, strict=True)
    columns = [np.concatenate([of_steps, last[is_cut]]) for of_steps, last in pairs]
    observed = Observed(network, columns, device)
    observed.update_statistics(steps)

    all_values = _values(network, observed, _stretches_of(unroll, is_cut), device)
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
        settings.gamma if unroll.elapsed is None else settings.gamma ** unroll.elapsed[None],
        settings.gae_lambda,
    )[0]
    returns = estimates + values
    spread = returns.var(dtype=np.float64)
    unexplained = estimates.var(dtype=np.float64)
    rounding = np.finfo(np.float32).eps * np.abs(returns).mean()
    normalised = (estimates - estimates.mean()) / float(np.sqrt(unexplained) + rounding or 1)

    arrays = unroll.masks, unroll.actions, unroll.log_probabilities, normalised, returns
    masks, actions, log_probabilities, advantage, targets = asyncrl.to_torch(arrays, device)
    network.returns.update(targets)
    return Batch(
        observed,
        masks,
        actions,
        log_probabilities,
        advantage,
        network.returns(targets),
        _stretches_of(unroll, is_cut=np.zeros_like(is_cut)),
        float(1 - unexplained / spread if spread else np.nan),
    )


def _stretches_of(unroll: Unroll, is_cut: NDArray[np.bool]) -> Stretches | None:
    """A cut sequence gets one more row, so that its last observation is valued with its memory."""
    if unroll.states is None:
        return None
    lengths = unroll.lengths
    rows = np.full((len(lengths), lengths.max() + 1), -1)
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = np.arange(unroll.steps)
    rows[is_cut, lengths[is_cut]] = unroll.steps + np.arange(is_cut.sum())
    return Stretches(rows, unroll.states)


def _values(
    network: Network, observed: Observed, stretches: Stretches | None, device: torch.device
) -> NDArray[Any]:
    """The value of every row, in the scale of the rewards."""
    count = observed.of_actor.count
    parts: Iterator[tuple[Any, Sequences | None]]
    if stretches:
        parts = stretches.parts(np.arange(len(stretches.rows)), _ROWS_AT_ONCE, device)
    else:
        firsts = range(0, count, _ROWS_AT_ONCE)
        parts = ((slice(first, first + _ROWS_AT_ONCE), None) for first in firsts)
    values = torch.empty(count, device=device)
    for rows, sequences in parts:
        _, values[rows] = observed.run(rows, sequences)
    return (values * network.returns.deviation + network.returns.mean).cpu().numpy()
