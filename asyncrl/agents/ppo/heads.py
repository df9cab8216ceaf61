"""The distributions that PPO's actions are drawn from. Only discrete ones have masks."""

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
        return self._log_probabilities(outputs, mask).gather(2, actions.unsqueeze(2)).sum((1, 2))

    def mean_entropy(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        log_p = self._log_probabilities(outputs, mask)
        return -(log_p.exp() * log_p).sum() / len(outputs)

    def _log_probabilities(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        return self._logits(outputs, mask).log_softmax(2)

    def _logits(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        logits = outputs.float().view(self._shape)
        if self._is_padded:
            logits = logits + self.padding
        if mask is None:
            return logits
        return logits.where(mask[:, self.places].view(self._shape), _NEVER)


class Gaussian(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.inputs = size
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
