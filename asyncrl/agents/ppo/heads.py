"""The distributions that PPO's actions are drawn from. Only discrete ones have masks.

All have the same methods, so that a `Joint` can hold the others as its parts.
"""

import math

import torch
from torch import Tensor, nn

_NEVER = -1e30
"""The logit of what cannot be chosen. It is finite, so that an entropy is too."""
_LEAST_LOGIT = -1e9


class Categorical(nn.Module):
    """Independent discrete choices. A choice with fewer values than the widest is padded."""

    padding: Tensor
    places: Tensor
    """For each padded logit, its index in a mask, which has no padding."""

    def __init__(self, choices: list[int]) -> None:
        super().__init__()
        self.inputs = len(choices) * max(choices)
        self.own_inputs = sum(choices)
        self.size = len(choices)
        self._shape = -1, len(choices), max(choices)
        self._is_padded = min(choices) < max(choices)
        used = torch.arange(max(choices)) < torch.tensor(choices)[:, None]
        self.register_buffer("padding", ~used * _NEVER, persistent=False)
        self.register_buffer("places", used.flatten().cumsum(0) - 1, persistent=False)

    def from_own(self, logits: Tensor) -> Tensor:
        """Pad the logits of a user's network.

        They are clamped, since they may be minus infinity.
        """
        return logits.clamp(min=_LEAST_LOGIT)[:, self.places]

    def sample(self, outputs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Draw by the exponential race: the value with the least noise / probability wins."""
        probabilities = self._logits(outputs, mask).softmax(2)
        noise = torch.rand_like(probabilities)
        if mask is not None or self._is_padded:
            noise.clamp_(min=1e-30)  # With 0, a legal value would tie with those that are not.
        actions = noise.log_().div_(probabilities).argmax(2, keepdim=True)
        return actions.squeeze(2), probabilities.gather(2, actions).log_().sum((1, 2))

    def mode(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return self._logits(outputs, mask).argmax(2)

    def log_prob(self, outputs: Tensor, mask: Tensor | None, actions: Tensor) -> Tensor:
        return (
            self._log_probabilities(outputs, mask).gather(2, actions.long()[..., None]).sum((1, 2))
        )

    def mean_entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        log_p = self._log_probabilities(outputs, mask)
        return -(log_p.exp() * log_p).sum() / len(outputs)

    def _log_probabilities(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return self._logits(outputs, mask).log_softmax(2)

    def _logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        logits = outputs.float().reshape(self._shape)
        if self._is_padded:
            logits = logits + self.padding
        if mask is None:
            return logits
        return logits.where(mask[:, self.places].view(self._shape), _NEVER)


class AmongCandidates(Categorical):
    """One choice, among as many places as the batch's longest row has. It always has a mask."""

    def __init__(self) -> None:
        super().__init__([1])

    def _logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        assert mask is not None
        return outputs.where(mask, _NEVER).unsqueeze(1)


class Gaussian(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.inputs = self.own_inputs = self.size = size
        self.log_deviation = nn.Parameter(torch.full((size,), -0.5))

    def from_own(self, means: Tensor) -> Tensor:
        return means

    def sample(self, outputs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        actions = outputs + torch.randn_like(outputs) * self.log_deviation.exp()
        return actions, self.log_prob(outputs, mask, actions)

    def mode(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return outputs.float()  # It goes through NumPy, which has no bfloat16.

    def log_prob(self, outputs: Tensor, mask: Tensor | None, actions: Tensor) -> Tensor:
        noise = (actions - outputs) / self.log_deviation.exp()
        return -noise.square().sum(1) / 2 - self._log_scale()

    def mean_entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return self._log_scale() + self.inputs / 2

    def _log_scale(self) -> Tensor:
        return self.log_deviation.sum() + self.inputs * math.log(2 * math.pi) / 2


class Joint(nn.Module):
    """Independent parts. Its actions are theirs side by side, as floats."""

    def __init__(self, discrete: Categorical, continuous: Gaussian) -> None:
        super().__init__()
        self.discrete = discrete
        self.continuous = continuous
        self.inputs = discrete.inputs + continuous.inputs

    @property
    def parts(self) -> tuple[Categorical, Gaussian]:
        return self.discrete, self.continuous

    def from_own(self, outputs: Tensor) -> Tensor:
        logits, means = outputs.tensor_split([self.discrete.own_inputs], 1)
        return torch.cat([self.discrete.from_own(logits), self.continuous.from_own(means)], 1)

    def sample(self, outputs: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        drawn = [part.sample(share, mask) for part, share in self._shares(outputs)]
        actions, log_probabilities = zip(*drawn, strict=True)
        return torch.cat([one.float() for one in actions], 1), torch.add(*log_probabilities)

    def mode(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return torch.cat(
            [part.mode(share, mask).float() for part, share in self._shares(outputs)], 1
        )

    def log_prob(self, outputs: Tensor, mask: Tensor | None, actions: Tensor) -> Tensor:
        own_actions = actions.split([part.size for part in self.parts], 1)
        pairs = zip(self._shares(outputs), own_actions, strict=True)
        return torch.add(*(part.log_prob(share, mask, own) for (part, share), own in pairs))

    def mean_entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return torch.add(*(part.mean_entropy(share, mask) for part, share in self._shares(outputs)))

    def _shares(self, outputs: Tensor) -> list[tuple[Categorical | Gaussian, Tensor]]:
        shares = outputs.split([part.inputs for part in self.parts], 1)
        return list(zip(self.parts, shares, strict=True))


Head = Categorical | Gaussian | Joint


def head_for(choices: list[int], box_size: int) -> Head:
    if choices and box_size:
        return Joint(Categorical(choices), Gaussian(box_size))
    return Categorical(choices) if choices else Gaussian(box_size)
