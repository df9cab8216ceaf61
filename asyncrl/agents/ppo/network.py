"""PPO's network: an encoder, perhaps a memory, and then an actor and a critic."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.nn.candidates import Scorer
from asyncrl.agents.nn.encoders import Encoded, Encoder, Inputs, RunningMoments, mark, mlp
from asyncrl.agents.nn.policies import PolicyNetwork
from asyncrl.agents.ppo.heads import AmongCandidates, Head, head_for
from asyncrl.agents.ppo.in_numpy import NumpyPolicy
from asyncrl.agents.ppo.memories import Entry, Recurrent, Sequences, Transformer
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.spaces.actions import Actions
from asyncrl.agents.spaces.observations import Observations
from asyncrl.agents.spaces.views import actors_seat, critics_space

_ROUNDING = 1e-5  # Returns that differ by a smaller share of their mean count as equal.
_LEAST_DEVIATION = 1e-30


class Returns(RunningMoments):
    """The scale in which the critic predicts returns.

    It has no constant that would suit only some size of reward, and it clamps no rare, large one.
    """

    def forward(self, returns: Tensor) -> Tensor:
        return (returns - self.mean) / self.deviation.clamp(min=_LEAST_DEVIATION)

    @property
    def deviation(self) -> Tensor:
        """It is 0 before the first batch, so that an untrained critic's values are 0 too."""
        return self.variance.sqrt().maximum(_ROUNDING * self.mean.abs()) * (self.count > 0)


class Network(PolicyNetwork):
    """The critic predicts normalised returns. What only it sees has an encoder of its own."""

    def __init__(self, seat: asyncrl.Seat, config: asyncrl.Config) -> None:
        settings: Settings = config.settings
        actions = Actions(seat.action_space, config.env.scale_wide_actions)
        normalise = settings.normalise_observations
        seen = actors_seat(seat, settings.critic_only)
        super().__init__(seen, config, _own_outputs(actions, settings), normalise)
        # It learns in the mode that it acts in, or dropout and batch norms would pass for a new
        # policy.
        self.encoder.eval()
        self.actions = actions
        self.head: Head = (
            AmongCandidates() if self.candidates else head_for(actions.choices, actions.box_size)
        )
        self.memory = _memory_for(self.encoder.size, settings)
        size = self.encoder.size
        if self.memory:
            size, self.state_size = self.memory.size, self.memory.state_size
        self.critic_encoder = None
        if (hidden_space := critics_space(seat, settings.critic_only)) is not None:
            reader = Observations(hidden_space, config.env.channel_axis)
            self.critic_encoder = Encoder(reader, normalise, config.env.pad_images)
        if not self.encoder.has_heads:
            self._add_heads(size, settings)
        self.returns = Returns()
        if self.actions.is_revised:
            mark(self, "env_scale_wide_actions")

    def _add_heads(self, size: int, settings: Settings) -> None:
        hidden = () if self.encoder.has_only_images else settings.hidden
        self.actor: Any
        if self.candidates:
            self.actor = Scorer(self.encoder.candidate_size, [size, *hidden], last_gain=0.01)
        else:
            self.actor = mlp([size, *hidden, self.head.inputs], nn.Tanh, last_gain=0.01)
        if self.critic_encoder:
            size, hidden = size + self.critic_encoder.size, settings.hidden
        self.critic = mlp([size, *hidden, 1], nn.Tanh)

    def forward(
        self, *inputs: Any, mask: Tensor | None = None, state: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Sampled actions and their log-probabilities, and with a memory the next states."""
        encoded, state = self._step(inputs, state)
        drawn = self.head.sample(*self.outputs(encoded, mask))
        return drawn if state is None else (*drawn, state)

    def play(
        self,
        *inputs: Any,
        mask: Tensor | None = None,
        state: Tensor | None = None,
        past: tuple[Entry, Tensor] | None = None,
    ) -> Any:
        """What actors call: `forward`, in NumPy if the network is small enough.

        A transformer's actors give a `past` in place of a state.
        """
        if past is not None:
            assert isinstance(self.memory, Transformer)
            encoded = self.encoder.encode(inputs)
            features, entry = self.memory.step_from(encoded.features, past)
            return self.head.sample(*self.outputs(encoded._replace(features=features), mask)), entry
        if not self.is_quick or self.memory:
            return self(*inputs, mask=mask, state=state)
        return self._in_numpy.sample(inputs[0].numpy(), None if mask is None else mask.numpy())

    @functools.cached_property
    def _in_numpy(self) -> NumpyPolicy:
        """Cached for one version. A `TorchModel` clears cached properties when it loads weights."""
        assert isinstance(self.encoder, Encoder)
        return NumpyPolicy(self.encoder.moments, self.actor, self.head)

    def choose(
        self, inputs: Inputs, mask: Tensor | None, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        encoded, state = self._step(inputs, state)
        return self.head.mode(*self.outputs(encoded, mask)), state

    def encode(self, inputs: Inputs, sequences: Sequences | None) -> Encoded:
        """Encode a minibatch for learning. Pass the result to `outputs` and `values`."""
        encoded = self.encoder.encode(inputs)
        if self.memory and sequences:
            return encoded._replace(features=self.memory.unroll(encoded.features, sequences))
        return encoded

    def outputs(self, encoded: Encoded, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The first two arguments of the head's methods. Candidates bring a mask of their own."""
        if choices := encoded.choices:
            return self.actor(encoded.features, choices), choices.legal if mask is None else mask
        if self.encoder.has_heads:
            return self.head.from_own(encoded.features), mask
        return self.actor(encoded.features), mask

    def values(self, encoded: Encoded, critic_inputs: Inputs = ()) -> Tensor:
        if encoded.values is not None:
            return encoded.values.squeeze(1)
        features = encoded.features
        if self.critic_encoder:
            features = torch.cat([features, self.critic_encoder(*critic_inputs)], 1)
        return self.critic(features).squeeze(1)

    def _step(self, inputs: Inputs, state: Tensor | None) -> tuple[Encoded, Tensor | None]:
        encoded = self.encoder.encode(inputs)
        if self.memory:
            features, state = self.memory.step(encoded.features, state)
            encoded = encoded._replace(features=features)
        return encoded, state


def _memory_for(features: int, settings: Settings) -> Recurrent | Transformer | None:
    size = settings.memory_size
    if settings.memory == "transformer":
        return Transformer(features, size, settings.memory_window, settings.memory_layers)
    return None if settings.memory == "none" else Recurrent(settings.memory, features, size)


def _own_outputs(actions: Actions, settings: Settings) -> int | str:
    """The width of a user's logits and means, or the reason why a user's network can have none."""
    if settings.memory != "none":
        return "settings.memory comes before the heads"
    if settings.critic_only:
        return "settings.critic_only goes to ppo's own critic"
    return sum(actions.choices) + actions.box_size
