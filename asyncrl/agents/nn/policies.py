"""What the networks of ppo and dqn share: their encoder, its inputs, and the method `greedy`.

An observation reaches an encoder in two steps. First, an actor's *reader* turns it into features,
which stack into columns. Usually those columns are the encoder's inputs. Candidates, and the
observations of a user's network with a `collate`, are columns of bytes. The encoder makes its
inputs from those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.nn.candidates import CandidateEncoder
from asyncrl.agents.nn.encoders import BaseEncoder, Encoder, Inputs
from asyncrl.agents.nn.own_network import OwnEncoder
from asyncrl.agents.spaces.candidates import (
    CandidateObservations,
    Candidates,
    check_choices,
    padded_flags,
)
from asyncrl.agents.spaces.observations import Observations

Calls = list[tuple[Any, ...]]

_QUICK_WEIGHTS = 100_000  # A full batch then takes a few milliseconds.
_CANDIDATE_WIDTH = 64  # without hidden layers


class PolicyNetwork(nn.Module):
    served_methods = ("greedy", "play")
    is_quick = False
    """Whether this is a served copy that is small, in `float32` and on a CPU."""
    state_size = 0
    """The length of its memory's state."""

    def __init__(
        self, seat: asyncrl.Seat, config: asyncrl.Config, outputs: int | str, normalise: bool
    ) -> None:
        """`seat` has what the actor sees. `outputs` is for an `OwnEncoder`."""
        super().__init__()
        settings = config.settings
        self._seat = asyncrl.Seat(seat.observation_space, seat.action_space)
        self.masks = asyncrl.Masks(seat.action_space)
        self.follows_masks = settings.masks and bool(self.masks.width)
        self.candidates = Candidates(seat, settings.candidates) if settings.candidates else None
        space, env = seat.observation_space, config.env
        self.encoder: BaseEncoder
        if settings.network is not None:
            self.encoder = OwnEncoder(seat, settings, outputs, self.candidates)
        elif self.candidates:
            reader = CandidateObservations(self.candidates, space, env.channel_axis)
            width = settings.hidden[0] if settings.hidden else _CANDIDATE_WIDTH
            self.encoder = CandidateEncoder(reader, width, normalise, env.pad_images)
        else:
            self.encoder = Encoder(Observations(space, env.channel_axis), normalise, env.pad_images)

    def choose(
        self, inputs: Inputs, mask: Tensor | None, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The best legal actions, and the next states."""
        raise NotImplementedError

    def greedy(
        self, call: tuple[Inputs, Any, Any, Any], mask: Any = None, state: Any = None
    ) -> Any:
        """`call` comes from `collate_greedy`.

        A mask or a state that was passed by name comes apart, stacked by the server.
        """
        inputs, checked_mask, collated_state, rows = call
        if mask is not None:
            device = next(self.parameters()).device
            checked_mask = asyncrl.to_torch(
                self._stacked(_rows_of(mask, len(rows)), inputs), device
            )
        state = collated_state if state is None else state
        if state is not None:
            self._check_state(state)
        actions, state = self.choose(inputs, checked_mask, state)
        return actions if state is None else (actions, state)

    def collate_greedy(self, calls: Calls) -> tuple[Any]:
        """Each call is `(observation, mask, state)`, and may leave out the last one or two."""
        observations, masks, states = zip(*(self._arguments(*call) for call in calls), strict=True)
        stacked_states = None
        if any(state is not None for state in states):
            blank = np.zeros(self.state_size, np.float32)
            stacked_states = np.array([blank if s is None else s for s in states], np.float32)
        inputs = self.inputs_for(observations)
        return ((inputs, self._stacked(masks, inputs), stacked_states, np.arange(len(calls))),)

    def inputs_for(self, observations: Sequence[Any]) -> Inputs:
        columns = self.encoder.reader.stack(observations)
        if self.candidates:
            counts = [self.candidates.count(one[self.candidates.key]) for one in observations]
            columns = *columns, self.candidates.flags(counts, [None] * len(counts))
        return self.encoder.collated(self.encoder.unpacked(columns))

    def bind(
        self, server: asyncrl.Server, key: str, config: asyncrl.Config, **options: Any
    ) -> None:
        model = config.served(self, self.served_methods)
        collate: dict[str, Callable[[Calls], Any]] = {"greedy": self.collate_greedy}
        if self.encoder.is_ragged:
            collate = dict.fromkeys(["forward", *model.methods], self._collate_ragged) | collate
        is_plain = isinstance(self.encoder, Encoder) and not self.encoder.has_images
        is_small = is_plain and sum(part.numel() for part in self.parameters()) <= _QUICK_WEIGHTS
        is_quick = is_small and not options.get("history") and not config.server.compile
        if is_quick and model.device.type == "cpu":
            options["inline"] = True  # Changing threads would cost as much as the pass.
            model.module.is_quick = config.server.precision in ("auto", "float32")
        server.bind(key, model, max_batch=1024, collate=collate, **options)

    def _collate_ragged(self, calls: Calls) -> Inputs:
        columns = list(map(as_column, zip(*calls, strict=True)))
        return tuple(self.encoder.collated(self.encoder.unpacked(columns)))

    def _arguments(self, observation: Any, mask: Any = None, state: Any = None) -> tuple[Any, ...]:
        self._seat.check(observation)
        if mask is None and self.follows_masks and isinstance(observation, dict):
            mask = observation.get("action_mask")
        return observation, mask, state

    def _stacked(self, masks: Sequence[Any], inputs: Inputs) -> Any:
        """Check the masks of a call of `greedy`."""
        if not self.candidates:
            return self.masks.stack(masks)
        *_, present, _ = inputs
        flags = self.candidates.flags(present.sum(1).tolist(), masks)
        check_choices(flags)
        return padded_flags(flags)[1]

    def _check_state(self, state: Any) -> None:
        if not self.state_size:
            raise ValueError("this policy has no memory, so it takes no state")
        if getattr(state, "shape", ())[1:] != (self.state_size,):
            raise ValueError(f"a state is the array of {self.state_size} that greedy last gave")


def as_column(values: Sequence[Any]) -> Any:
    """Stack a reader's values. NumPy's own type for bytes would drop their last zeros."""
    return np.array(values, object if isinstance(values[0], bytes) else None)


def _rows_of(nest: Any, count: int) -> list[Any]:
    """Take a stacked nest apart."""
    if nest is None:
        return [None] * count
    if isinstance(nest, dict):
        rows = _rows_of(list(nest.values()), count)
        return [dict(zip(nest, row, strict=True)) for row in rows]
    if isinstance(nest, tuple | list):
        parts = [_rows_of(part, count) for part in nest]
        return [tuple(part[row] for part in parts) for row in range(count)]
    return list(nest.cpu().numpy())


class Rows:
    """A batch's features in the learner. Index it by rows to get an encoder's inputs."""

    def __init__(self, columns: Sequence[Any], encoder: BaseEncoder, device: torch.device) -> None:
        self.count = len(columns[0])
        self._encoder = encoder
        self._device = device
        if encoder.is_ragged:
            self._columns = encoder.unpacked(columns)
        else:
            self._columns = asyncrl.to_torch(list(columns), device)

    def __getitem__(self, rows: Tensor | slice) -> Inputs:
        if not self._encoder.is_ragged:
            return [column[rows] for column in self._columns]
        numbers = rows if isinstance(rows, slice) else rows.cpu().numpy()
        inputs = self._encoder.collated([column[numbers] for column in self._columns])
        return asyncrl.to_torch(inputs, self._device)
