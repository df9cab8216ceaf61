"""PPO's memories. Each appends its output to the encoder's features.

`step` takes one step from a state, which is one vector, and zeros at an episode's start. `unroll`
computes whole sequences for the learner, and gives what `step` would.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.ppo.settings import HEADS

_SLOPES = 1 / 2, 1 / 16, 0.0, 0.0
"""At first, each head's score for an earlier step falls by this much with each step of distance."""
_BIAS_SCALE = 8.0  # Adam moves each weight by about the learning rate, which is slow for a score.
_NEVER = -1e4  # A score that gets no attention, and is finite in float16.

Entry = list[tuple[Tensor, Tensor]]
"""Each layer's key and value, as (rows, heads, size). A past has (rows, steps, heads, size)."""


class Sequences(NamedTuple):
    """How the rows of a batch form sequences. Each sequence's rows come together, in order."""

    is_step: Tensor
    """(sequences, places). A `Recurrent`'s steps come first, and a `Transformer`'s last."""
    states: Tensor | None = None
    """For a `Recurrent`: the state before the first step of each sequence."""
    is_context: Tensor | None = None
    """For a `Transformer`: the places of the earlier steps that it attends to."""
    context_rows: Tensor | None = None
    """Those steps as rows of the batch, one sequence after the other."""
    context: Tensor | None = None
    """Their features, once they are encoded. None if there are no such steps."""


class Recurrent(nn.Module):
    """An LSTM or a GRU."""

    def __init__(self, kind: str, features: int, size: int) -> None:
        super().__init__()
        self._is_lstm = kind == "lstm"
        self.layer = (nn.LSTM if self._is_lstm else nn.GRU)(features, size, batch_first=True)
        self.size = features + size
        self.state_size = 2 * size if self._is_lstm else size

    def step(self, features: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """One step, written out. That is quicker than the layer's own, and can be exported."""
        if state is None:
            state = features.new_zeros(features.shape[0], self.state_size)
        layer: Any = self.layer  # torch's annotations lack its parameters.
        hidden, *cell = state.float().split(layer.hidden_size, 1)
        from_input = nn.functional.linear(features, layer.weight_ih_l0, layer.bias_ih_l0).float()
        from_hidden = nn.functional.linear(hidden, layer.weight_hh_l0, layer.bias_hh_l0).float()
        if self._is_lstm:
            input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, 1)
            cell = [forget_gate.sigmoid() * cell[0] + input_gate.sigmoid() * candidate.tanh()]
            hidden = output_gate.sigmoid() * cell[0].tanh()
        else:
            reset, update, _ = (from_input + from_hidden).sigmoid().chunk(3, 1)
            candidate = (from_input.chunk(3, 1)[2] + reset * from_hidden.chunk(3, 1)[2]).tanh()
            hidden = update * hidden + (1 - update) * candidate
        return torch.cat([features, hidden], 1), torch.cat([hidden, *cell], 1)

    def unroll(self, features: Tensor, sequences: Sequences) -> Tensor:
        assert sequences.states is not None
        first = [
            part[None].contiguous() for part in sequences.states.split(self.layer.hidden_size, 1)
        ]
        grid = _on_grid(features, sequences.is_step)
        hidden, _ = self.layer(grid, tuple(first) if self._is_lstm else first[0])
        return torch.cat([features, hidden[sequences.is_step]], 1)


class Transformer(nn.Module):
    """Each layer attends to the `window` steps before, with a learned bias for each distance."""

    def __init__(self, features: int, size: int, window: int, layers: int) -> None:
        super().__init__()
        self._window = window
        self._head_shape = HEADS, size // HEADS
        self.embed = nn.Linear(features, size)
        self.layers: Any = nn.ModuleList(_Layer(size, window) for _ in range(layers))
        self.norm = nn.LayerNorm(size)
        self.size = features + size
        self.state_size = window * (2 * layers * size + 1)
        self.context_steps = layers * window
        """How many steps back a step's output depends on."""

    def history(self, max_bytes: int | None) -> asyncrl.History:
        entry = [(torch.zeros(self._head_shape),) * 2] * len(self.layers)
        return asyncrl.History(entry, self._window, max_bytes)

    def step_from(self, features: Tensor, past: tuple[Entry, Tensor]) -> tuple[Tensor, Entry]:
        """One step from a `History`'s past."""
        entries, is_real = past
        distances = torch.arange(is_real.shape[1], 0, -1, device=features.device)[None]
        tokens = self.embed(features)[:, None]
        entry = []
        for layer, (keys, values) in zip(self.layers, entries, strict=True):
            query, key, value = layer.project(tokens).unbind(2)
            entry.append((key[:, 0], value[:, 0]))
            tokens = layer(tokens, query, keys, values, distances, is_real[:, None])
        return torch.cat([features, self.norm(tokens[:, 0])], 1), entry

    def step(self, features: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """A state has each of the last steps' entries, and then a 1 to show that it is real."""
        if state is None:
            state = features.new_zeros(features.shape[0], self.state_size)
        steps = state.float().unflatten(1, (self._window, -1))
        by_layer = steps[:, :, :-1].unflatten(2, (-1, 2, *self._head_shape)).unbind(2)
        entries = [(pair[:, :, 0], pair[:, :, 1]) for pair in by_layer]
        output, entry = self.step_from(features, (entries, steps[:, :, -1] > 0))
        newest = [part.flatten(1).float() for pair in entry for part in pair]
        is_real = torch.ones_like(steps[:, 0, :1])
        return output, torch.cat([steps[:, 1:].flatten(1), *newest, is_real], 1)

    def unroll(self, features: Tensor, sequences: Sequences) -> Tensor:
        is_step, is_context = sequences.is_step, sequences.is_context
        assert is_context is not None
        is_real = is_context | is_step
        longest = int(is_step.any(0).sum())
        tokens = _on_grid(self.embed(features), is_step)
        if sequences.context is not None:
            tokens = tokens + _on_grid(self.embed(sequences.context), is_context)
        for index, layer in enumerate(self.layers):
            # A layer's output is needed only as far back as the layers after it can see.
            later_layers = len(self.layers) - 1 - index
            count = min(tokens.shape[1], longest + later_layers * self._window)
            times = torch.arange(tokens.shape[1], device=tokens.device)
            distances = times[-count:, None] - times
            is_seen = (
                is_real[:, None, -len(times) :] & (distances > 0) & (distances <= self._window)
            )
            queries, keys, values = layer.project(tokens).unbind(2)
            tokens, queries = tokens[:, -count:], queries[:, -count:]
            tokens = layer(tokens, queries, keys, values, distances.clamp(1, self._window), is_seen)
        return torch.cat([features, self.norm(tokens[is_step[:, -longest:]])], 1)


class _Layer(nn.Module):
    def __init__(self, size: int, window: int) -> None:
        super().__init__()
        self.project = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 3 * size), nn.Unflatten(-1, (3, HEADS, -1))
        )
        slopes = torch.tensor(_SLOPES)[:, None]
        self.bias = nn.Parameter(-slopes * torch.arange(window) / _BIAS_SCALE)
        self.merge = nn.Linear(size, size)
        self.mix = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 2 * size), nn.ReLU(), nn.Linear(2 * size, size)
        )

    def forward(
        self,
        tokens: Tensor,  # (rows, queries, size)
        queries: Tensor,  # (rows, queries, heads, size)
        keys: Tensor,  # (rows, keys, heads, size), and so are the values
        values: Tensor,
        distances: Tensor,  # (queries, keys), from 1 to the window
        is_seen: Tensor,  # (rows, queries, keys)
    ) -> Tensor:
        if keys.shape[1]:
            bias = self.bias.index_select(1, distances.flatten() - 1).view(-1, *distances.shape)
            scores = torch.where(is_seen[:, None], _BIAS_SCALE * bias, _NEVER)
            queries, keys, values = (part.transpose(1, 2) for part in (queries, keys, values))
            read = nn.functional.scaled_dot_product_attention(queries, keys, values, scores)
            # An episode's first step has nothing to attend to.
            tokens = tokens + self.merge(read.transpose(1, 2).flatten(2)) * is_seen.any(2, True)
        return tokens + self.mix(tokens)


def _on_grid(rows: Tensor, is_used: Tensor) -> Tensor:
    """Rows as (sequences, longest, size), with zeros in the places that are not used."""
    return rows.new_zeros(*is_used.shape, rows.shape[1]).index_put((is_used,), rows)
