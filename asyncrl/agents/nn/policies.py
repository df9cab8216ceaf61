"""What the networks of ppo and dqn share: their inputs, and the served method `greedy`.

An observation reaches an encoder in two steps. First, an actor's *reader* turns it into features,
which stack into columns. Usually those columns are the encoder's inputs. If the user's network has
a `collate`, there is one column of packed observations, and `collate` makes the input from it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.nn.encoders import Encoder
from asyncrl.agents.nn.own_network import OwnEncoder

Inputs = Sequence[Any]
Calls = list[tuple[Any, ...]]

_QUICK_WEIGHTS = 100_000  # A full batch then takes a few milliseconds.


class PolicyNetwork(nn.Module):
    encoder: Encoder | OwnEncoder
    masks: asyncrl.Masks
    follows_masks: bool
    served_methods: tuple[str, ...] = ("greedy",)
    is_quick = False
    """Whether this is a served copy that is small, in `float32` and on a CPU."""
    state_size = 0
    """The length of its memory's state."""

    def __init__(self, seat: asyncrl.Seat) -> None:
        super().__init__()
        self._seat = asyncrl.Seat(seat.observation_space, seat.action_space)

    def choose(
        self, inputs: Inputs, mask: Tensor | None, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The best legal actions, and the next states."""
        raise NotImplementedError

    def greedy(self, call: tuple[Inputs, Any, Any], mask: Any = None, state: Any = None) -> Any:
        """`call` comes from `collate_greedy`.

        A mask or a state that was passed by name comes apart.
        """
        inputs, collated_mask, collated_state = call
        mask = collated_mask if mask is None else self._checked_mask(mask)
        state = collated_state if state is None else state
        if state is not None:
            self._check_state(state)
        actions, state = self.choose(inputs, mask, state)
        return actions if state is None else (actions, state)

    def collate_greedy(self, calls: Calls) -> tuple[Any]:
        """Each call is `(observation, mask, state)`, and may leave out the last one or two."""
        observations, masks, states = zip(*(self._arguments(*call) for call in calls), strict=True)
        stacked_states = None
        if any(state is not None for state in states):
            blank = np.zeros(self.state_size, np.float32)
            stacked_states = np.array([blank if s is None else s for s in states], np.float32)
        return ((self.inputs_for(observations), self.masks.stack(masks), stacked_states),)

    def inputs_for(self, observations: Sequence[Any]) -> Inputs:
        if self.encoder.collate:
            return (self.encoder.collate(list(observations)),)
        return self.encoder.reader.stack(observations)

    def bind(
        self, server: asyncrl.Server, key: str, config: asyncrl.Config, **options: Any
    ) -> None:
        model = config.served(self, self.served_methods)
        collate: dict[str, Callable[[Calls], Any]] = {"greedy": self.collate_greedy}
        if self.encoder.collate:
            collate = dict.fromkeys(["forward", *model.methods], self._collate_packed) | collate
        is_plain = isinstance(self.encoder, Encoder) and not self.encoder.has_images
        is_small = is_plain and sum(part.numel() for part in self.parameters()) <= _QUICK_WEIGHTS
        if is_small and model.device.type == "cpu" and not config.server.compile:
            options["inline"] = True  # Changing threads would cost as much as the pass.
            model.module.is_quick = config.server.precision in ("auto", "float32")
        server.bind(key, model, max_batch=1024, collate=collate, **options)

    def _collate_packed(self, calls: Calls) -> Inputs:
        return self.inputs_for(unpacked([packed for (packed,) in calls]))

    def _arguments(self, observation: Any, mask: Any = None, state: Any = None) -> tuple[Any, ...]:
        self._seat.check(observation)
        if mask is None and self.follows_masks and isinstance(observation, dict):
            mask = observation.get("action_mask")
        return observation, mask, state

    def _checked_mask(self, mask: Any) -> Tensor:
        """Check a mask that was passed by name.

        The server has stacked a list of flags as columns.
        """
        rows = _side_by_side(mask)
        return asyncrl.to_torch(self.masks.stack(list(rows.cpu().numpy())), rows.device)

    def _check_state(self, state: Any) -> None:
        if not self.state_size:
            raise ValueError("this policy has no memory, so it takes no state")
        if getattr(state, "shape", ())[1:] != (self.state_size,):
            raise ValueError(f"a state is the array of {self.state_size} that greedy last gave")


def _side_by_side(nest: Any) -> Tensor:
    if isinstance(nest, tuple | list):
        return torch.cat([_side_by_side(part) for part in nest], 1)
    return nest.reshape(len(nest), -1)


class Rows:
    """A batch's features in the learner. Index it by rows to get an encoder's inputs."""

    def __init__(self, columns: Sequence[Any], encoder: Any, device: torch.device) -> None:
        self.count = len(columns[0])
        self._collate = encoder.collate
        self._device = device
        if self._collate:
            self._observations = unpacked(columns[0])
        else:
            self._tensors: list[Tensor] = asyncrl.to_torch(list(columns), device)

    def __getitem__(self, rows: Tensor | slice) -> Inputs:
        if not self._collate:
            return [column[rows] for column in self._tensors]
        numbers = range(self.count)[rows] if isinstance(rows, slice) else rows.tolist()
        collated = self._collate([self._observations[number] for number in numbers])
        return asyncrl.to_torch([collated], self._device)


def unpacked(column: Any) -> list[Any]:
    """Unpack a column that a `Packed` reader has made."""
    return [asyncrl.from_bytes(one) for one in column]
