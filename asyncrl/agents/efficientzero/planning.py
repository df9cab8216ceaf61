"""Search in the learned model. It runs on the server, so hidden states never leave the device."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

import asyncrl
from asyncrl import search
from asyncrl.agents.efficientzero.network import Network
from asyncrl.agents.efficientzero.settings import END_OF_PLAY, Settings
from asyncrl.agents.efficientzero.targets import Array
from asyncrl.agents.spaces.views import Conventions, expose_conventions

_Method = TypeVar("_Method")
_never_compiled: Callable[[_Method], _Method] = torch.compiler.disable
"""A search is mostly Python and NumPy, which `server.compile` could not speed up."""


class Planner(Network):
    """The served model, with `play` for actors and `refresh` for reanalysis.

    Each row has a seed, and a batch's noise is drawn from the seeds of its rows.
    """

    def __init__(self, config: asyncrl.Config) -> None:
        super().__init__(config)
        self._settings: Settings = config.settings

    @_never_compiled
    def play(
        self, frames: Tensor, seeds: Tensor, temperature: float, mask: Tensor | None = None
    ) -> tuple[Any, ...]:
        """The action, the visits' shares, and the value before and after the search.

        A temperature of 0 is for evaluation: the most visited action, and no noise.
        """
        hidden, logits, values = self.initial(frames)
        rng = np.random.default_rng(seeds.tolist()) if temperature else None
        found = self.plan(hidden, logits, values, rng, temperature, mask)
        return found.action, found.policy, values, np.float32(found.value)

    @_never_compiled
    def refresh(
        self,
        windows: Tensor,
        valued: Tensor,
        searched: Tensor,
        seeds: Tensor,
        legal: Tensor | None = None,
    ) -> tuple[Array, Array]:
        """Values (rows, steps) and policies (rows, steps, actions), for windows of frames.

        `valued` says which steps need a value, and `searched` which a search. The others get zeros.
        `legal` has each step's action mask. A frame is sent once, and is stacked here with those
        before it.
        """
        settings = self._settings
        rng = np.random.default_rng(seeds.tolist())
        wants_value = valued.cpu().numpy()
        wants_search = searched.cpu().numpy()
        values = np.zeros(wants_value.shape, np.float32)
        policies = np.zeros((*values.shape, self.actions), np.float32)
        for wanted in wants_search, wants_value & ~wants_search:
            places = np.argwhere(wanted)
            for first in range(0, len(places), settings.slice_size):
                rows, steps = places[first : first + settings.slice_size].T
                roots = self.initial(self._stacks(windows, rows, steps))
                values[rows, steps] = roots[2].cpu().numpy()
                if wanted is wants_search:
                    mask = None if legal is None else legal.cpu().numpy()[rows, steps]
                    found = self.plan(*roots, rng, mask=mask)
                    policies[rows, steps] = found.policy
                    if settings.value_from_search:
                        values[rows, steps] = found.value
        return values, policies

    def plan(
        self,
        hidden: Tensor,
        logits: Tensor,
        values: Tensor,
        rng: np.random.Generator | None,
        temperature: float = 1.0,
        mask: Any = None,
    ) -> search.Result:
        """Search from the hidden states, logits and values that `initial` gave.

        The mask holds only at the roots, since the model does not predict later ones.
        """
        settings = self._settings
        rows = len(hidden)
        memory = values.new_zeros((rows, 2, settings.lstm_width))
        state = hidden, memory, values.new_zeros(rows), values.new_zeros(rows)
        return search.puct_many(
            search.Node(state, logits, values, legal=mask),
            self._expand,
            settings.simulations,
            rng,
            temperature=temperature,
            discount=settings.gamma,
        )

    def _expand(self, states: tuple[Tensor, ...], actions: Tensor) -> search.Node:
        """A reward is the rise in the value prefix, which resets with the LSTM's state."""
        hidden, memory, prefix, depth = states
        goes_on = depth % self._settings.prefix_horizon != 0
        memory *= goes_on[:, None, None]
        hidden, logits, value, next_prefix, memory = self.recurrent(hidden, actions, memory)
        state = hidden, memory, next_prefix, depth + 1
        return search.Node(state, logits, value, next_prefix - prefix * goes_on)

    def _stacks(self, windows: Tensor, rows: Array, steps: Array) -> Tensor:
        places = (
            rows[:, None] * windows.shape[1] + steps[:, None] + np.arange(self._settings.frames)
        )
        chosen = torch.from_numpy(places.ravel()).to(windows.device)
        return windows.flatten(0, 1).index_select(0, chosen).unflatten(0, places.shape)


_METHODS = "play", "refresh"


def setup(server: asyncrl.Server, config: asyncrl.Config) -> None:
    settings: Settings = config.settings
    planner = Planner(config)
    for key in ("policy", "target"):
        server.bind(key, config.served(planner, _METHODS), max_batch=settings.slice_size)
    replay = asyncrl.Replay(
        settings.capacity,
        settings.alpha,
        config.seed,
        samples_per_insert=settings.samples_per_insert,
    )

    async def end_of_play() -> None:
        """No more steps will come, so samples no longer wait for them."""
        replay.samples_per_insert = None

    server.add_replay("steps", replay)
    server.add_queue("batches", settings.queue)
    server.expose(END_OF_PLAY, end_of_play)
    expose_conventions(server, Conventions.of(config))
