"""PPO's network: an encoder, perhaps a memory, and then an actor and a critic."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.nn.encoders import Encoder, RunningMoments, mark, mlp
from asyncrl.agents.nn.own_network import OwnEncoder
from asyncrl.agents.nn.policies import Inputs, PolicyNetwork
from asyncrl.agents.ppo.heads import Categorical, Gaussian
from asyncrl.agents.ppo.in_numpy import NumpyPolicy
from asyncrl.agents.ppo.settings import Settings
from asyncrl.agents.spaces.actions import Actions
from asyncrl.agents.spaces.observations import Observations

_ROUNDING = 1e-5  # Returns that differ by a smaller share of their mean count as equal.
_LEAST_DEVIATION = 1e-30


class Sequences(NamedTuple):
    """How the rows of a batch form sequences. Each sequence's rows come together, in order."""

    states: Tensor
    """The memory's state before the first step of each sequence."""
    places: Tensor
    """Each row's index in a flattened grid of (sequences, longest)."""
    longest: int


class Memory(nn.Module):
    """An LSTM or a GRU, whose output is appended to the features. A state is one vector."""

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
        count = len(sequences.states)
        grid = features.new_zeros(count * sequences.longest, features.shape[1])
        grid = grid.index_copy(0, sequences.places, features).view(count, sequences.longest, -1)
        first = [
            part[None].contiguous() for part in sequences.states.split(self.layer.hidden_size, 1)
        ]
        hidden, _ = self.layer(grid, tuple(first) if self._is_lstm else first[0])
        return torch.cat([features, hidden.flatten(0, 1)[sequences.places]], 1)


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
    """The critic predicts normalised returns."""

    served_methods = ("greedy", "play")

    def __init__(self, seat: asyncrl.Seat, config: asyncrl.Config) -> None:
        super().__init__(seat)
        settings: Settings = config.settings
        self.actions = Actions(seat.action_space, config.env.scale_wide_actions)
        self.masks = asyncrl.Masks(seat.action_space)
        self.follows_masks = settings.masks and bool(self.masks.width)
        self.encoder = _encoder(seat, config, self.masks.width or self.actions.size)
        choices = self.actions.choices
        self.head = Categorical(choices) if choices else Gaussian(self.actions.size)
        self.memory = None
        size = self.encoder.size
        if settings.memory != "none":
            self.memory = Memory(settings.memory, size, settings.memory_size)
            size, self.state_size = self.memory.size, self.memory.state_size
        if not self.encoder.has_heads:
            sizes = [size, *(() if self.encoder.has_only_images else settings.hidden)]
            self.actor = mlp([*sizes, self.head.inputs], nn.Tanh, last_gain=0.01)
            self.critic = mlp([*sizes, 1], nn.Tanh)
        self.returns = Returns()
        if self.actions.is_revised:
            mark(self, "env_scale_wide_actions")

    def forward(
        self, *inputs: Any, mask: Tensor | None = None, state: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Sampled actions and their log-probabilities, and with a memory the next states."""
        outputs, state = self._step(inputs, state)
        drawn = self.head.sample(outputs, mask)
        return drawn if state is None else (*drawn, state)

    def play(self, *inputs: Any, mask: Tensor | None = None, state: Tensor | None = None) -> Any:
        """What actors call: `forward`, in NumPy if the network is small enough."""
        if not self.is_quick or self.memory:
            return self(*inputs, mask=mask, state=state)
        return self._in_numpy.sample(inputs[0].numpy(), None if mask is None else mask.numpy())

    @functools.cached_property
    def _in_numpy(self) -> NumpyPolicy:
        """Cached for one version. A `TorchModel` clears cached properties when it loads weights."""
        return NumpyPolicy(self.encoder.moments, self.actor, self.head)

    def choose(
        self, inputs: Inputs, mask: Tensor | None, state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        outputs, state = self._step(inputs, state)
        return self.head.mode(outputs, mask), state

    def encode(self, inputs: Inputs, sequences: Sequences | None) -> Any:
        """Encode a minibatch for learning. Pass the result to `outputs` and `values`."""
        encoded = self.encoder(*inputs)
        return self.memory.unroll(encoded, sequences) if self.memory and sequences else encoded

    def outputs(self, encoded: Any) -> Tensor:
        return self.head.from_own(encoded[0]) if self.encoder.has_heads else self.actor(encoded)

    def values(self, encoded: Any) -> Tensor:
        return (encoded[1] if self.encoder.has_heads else self.critic(encoded)).squeeze(1)

    def _step(self, inputs: Inputs, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        encoded = self.encoder(*inputs)
        if self.state_size:
            encoded, state = self.memory.step(encoded, state)  # type: ignore[union-attr]
        return self.outputs(encoded), state


def _encoder(seat: asyncrl.Seat, config: asyncrl.Config, outputs: int) -> Encoder | OwnEncoder:
    settings: Settings = config.settings
    if settings.network is None:
        observations = Observations(seat.observation_space, config.env.channel_axis)
        return Encoder(observations, settings.normalise_observations, config.env.pad_images)
    no_heads = "settings.memory comes before the heads"
    # It learns in the mode that it acts in, or dropout and batch norms would pass for a new policy.
    return OwnEncoder(seat, settings, outputs if settings.memory == "none" else no_heads).eval()
