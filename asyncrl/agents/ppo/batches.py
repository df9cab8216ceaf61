"""Turning an unroll into a training batch with advantages, and cutting it into minibatches."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import asyncrl
from asyncrl.agents.nn.encoders import Encoded
from asyncrl.agents.nn.losses import advantages, dealt
from asyncrl.agents.nn.policies import Rows
from asyncrl.agents.nn.ranks import ALONE, Ranks, Shard
from asyncrl.agents.ppo.memories import Sequences
from asyncrl.agents.ppo.network import Network
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.ppo.unrolls import Unroll

_ROWS_AT_ONCE = 2048


class Part(NamedTuple):
    """A rank's part of a minibatch."""

    rows: Tensor
    """Their indices."""
    sequences: Sequences | None
    """With a memory: the sequences that the rows form."""
    is_stand_in: bool = False
    """Whether the rank has no rows in this minibatch, so that these must not count."""


class Stretches(NamedTuple):
    """A batch's sequences, for a network with a memory."""

    rows: NDArray[np.intp]
    """Row indices, of shape (sequences, longest), with -1 after a sequence's end."""
    states: Any
    """For an LSTM or a GRU: the state before each sequence."""
    contexts: NDArray[np.intp] | None
    """For a transformer: the indices of the rows before each sequence, laid out like `rows`."""

    def parts(
        self, size: int, device: torch.device, ranks: Ranks, rng: np.random.Generator | None
    ) -> Iterator[Part]:
        """Yield minibatches of whole sequences, with about `size` rows of all ranks in each."""
        lengths, shard = ranks.joined((self.rows >= 0).sum(1))
        order = rng.permutation(shard.total) if rng else np.arange(shard.total)
        lengths = lengths[order]
        count = max(1, lengths.sum() // size)
        shares = (lengths.cumsum() - lengths) * count // lengths.sum()
        order -= shard.first
        is_own = (order >= 0) & (order < shard.size)
        for share in np.unique(shares):
            own = order[is_own & (shares == share)]
            chosen = own if len(own) else np.zeros(1, np.intp)
            grid = self.rows[chosen]
            rows, sequences = asyncrl.to_torch((grid[grid >= 0], self._sequences(chosen)), device)
            yield Part(rows, sequences, is_stand_in=not len(own))

    def _sequences(self, chosen: NDArray[np.intp]) -> Sequences:
        steps = (self.rows[chosen] >= 0).sum(1, keepdims=True)
        if self.states is not None:
            return Sequences(np.arange(steps.max()) < steps, states=self.states[chosen])
        assert self.contexts is not None
        grid: Any = self.contexts[chosen]
        totals = steps + (grid >= 0).sum(1, keepdims=True)
        from_the_end = np.arange(totals.max(), 0, -1)
        is_step = from_the_end <= steps
        return Sequences(is_step, None, (from_the_end <= totals) & ~is_step, grid[grid >= 0])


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

    def update_statistics(self, steps: int, ranks: Ranks) -> None:
        self._network.encoder.update_statistics(self.of_actor, steps, ranks)
        if encoder := self._network.critic_encoder:
            encoder.update_statistics(self._of_critic, steps, ranks)

    def run(self, rows: Tensor | slice, sequences: Sequences | None) -> tuple[Encoded, Tensor]:
        """The encoded rows, and their normalised values."""
        if sequences and sequences.context_rows is not None and len(sequences.context_rows):
            context = self._network.encoder.encode(self.of_actor[sequences.context_rows])
            sequences = sequences._replace(context=context.features)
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
    ranks: Ranks
    shard: Shard

    def minibatches(self, size: int, rng: np.random.Generator) -> Iterator[Part]:
        """One epoch, in a random order. `rng` must be in the same state on every rank."""
        device = self.actions.device
        if self.stretches:
            yield from self.stretches.parts(size, device, self.ranks, rng)
            return
        count = max(1, round(self.shard.total / size))
        for rows, is_stand_in in dealt(self.shard, count, rng, device):
            yield Part(rows, None, is_stand_in)


@torch.no_grad()
def prepare(
    network: Network, unroll: Unroll, settings: Settings, device: torch.device, ranks: Ranks = ALONE
) -> Batch:
    """Update the normalisers, and compute advantages and returns with the current critic.

    A sequence that has not terminated is *cut*, and bootstraps from the observation that followed
    it.
    """
    steps = unroll.steps
    lasts = unroll.lengths.cumsum() - 1
    is_cut = ~unroll.terminated[lasts]
    pairs = zip(unroll.features, unroll.last_features, strict=True)
    columns = [np.concatenate([of_steps, last[is_cut]]) for of_steps, last in pairs]
    valued = len(columns[0])
    if unroll.contexts is not None:
        columns = list(map(np.concatenate, zip(columns, unroll.contexts, strict=True)))
    observed = Observed(network, columns, device)
    if settings.learning_rate != 0:  # With 0, the policy must not change at all.
        observed.update_statistics(steps, ranks)

    at_once = _ROWS_AT_ONCE if unroll.contexts is None else settings.minibatch_size
    stretches = _stretches_of(unroll, is_cut, valued)
    all_values = _values(network, observed, stretches, at_once, device)[:valued]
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
    of_all_ranks, shard = ranks.joined(np.stack([estimates, returns], 1))
    all_estimates, all_returns = of_all_ranks.T.copy()
    spread = all_returns.var(dtype=np.float64)
    unexplained = all_estimates.var(dtype=np.float64)
    rounding = np.finfo(np.float32).eps * np.abs(all_returns).mean()
    normalised = (estimates - all_estimates.mean()) / float(np.sqrt(unexplained) + rounding or 1)

    arrays = unroll.masks, unroll.actions, unroll.log_probabilities, normalised, returns
    masks, actions, log_probabilities, advantage, targets = asyncrl.to_torch(arrays, device)
    network.returns.update(asyncrl.to_torch(all_returns, device))
    return Batch(
        observed,
        masks,
        actions,
        log_probabilities,
        advantage,
        network.returns(targets),
        _stretches_of(unroll, np.zeros_like(is_cut), valued),
        float(1 - unexplained / spread if spread else np.nan),
        ranks,
        shard,
    )


def _stretches_of(unroll: Unroll, is_cut: NDArray[np.bool], first_context: int) -> Stretches | None:
    """A cut sequence gets one more row, so that its last observation is valued with its memory."""
    if unroll.states is None and unroll.context_lengths is None:
        return None
    lengths = unroll.lengths
    rows = np.full((len(lengths), lengths.max() + 1), -1)
    rows[np.arange(rows.shape[1]) < lengths[:, None]] = np.arange(unroll.steps)
    rows[is_cut, lengths[is_cut]] = unroll.steps + np.arange(is_cut.sum())
    contexts = None
    if (before := unroll.context_lengths) is not None:
        contexts = np.full((len(lengths), before.max()), -1)
        is_context = np.arange(before.max()) < before[:, None]
        contexts[is_context] = first_context + np.arange(before.sum())
    return Stretches(rows, unroll.states, contexts)


def _values(
    network: Network,
    observed: Observed,
    stretches: Stretches | None,
    at_once: int,
    device: torch.device,
) -> NDArray[Any]:
    """The value of every row but the contexts, in the scale of the rewards."""
    count = observed.of_actor.count
    parts: Iterator[tuple[Any, Sequences | None]]
    if stretches:
        parts = (part[:2] for part in stretches.parts(at_once, device, ALONE, None))
    else:
        firsts = range(0, count, at_once)
        parts = ((slice(first, first + at_once), None) for first in firsts)
    values = torch.zeros(count, device=device)
    for rows, sequences in parts:
        _, values[rows] = observed.run(rows, sequences)
    return (values * network.returns.deviation + network.returns.mean).cpu().numpy()
