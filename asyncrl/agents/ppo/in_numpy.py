"""`Network.forward` in NumPy, for the built-in network without images or a memory.

That pass is twenty tiny operations, which take a third as long in NumPy as in torch. On a CPU, that
saves a seventh of the cost of a quick environment's step. A test checks that the two agree.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from asyncrl.agents.nn.encoders import LIMIT, RunningMoments
from asyncrl.agents.ppo.heads import Categorical, Gaussian, Head, Joint

Array = NDArray[Any]


class NumpyPolicy:
    """The policy of one version, with copies of its weights."""

    def __init__(self, moments: RunningMoments | None, actor: nn.Sequential, head: Head) -> None:
        self._moments = None if moments is None else _arrays(moments.mean, moments.deviation)
        layers = [layer for layer in actor if isinstance(layer, nn.Linear)]
        *self._hidden, self._last = [_arrays(layer.weight.T, layer.bias) for layer in layers]
        self._rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
        self._logit_count = 0
        self._has_means = False
        for part in head.parts if isinstance(head, Joint) else [head]:
            if isinstance(part, Categorical):
                self._logit_count = part.inputs
                self._padding, self._places = _arrays(part.padding, part.places)
                self._is_padded = bool(self._padding.any())
            elif isinstance(part, Gaussian):
                self._has_means = True
                (self._log_deviation,) = _arrays(part.log_deviation)

    def sample(self, values: Array, mask: Array | None) -> tuple[Array, Array]:
        """The actions, and their log-probabilities."""
        if self._moments:
            mean, deviation = self._moments
            values = np.minimum(np.maximum((values - mean) / deviation, -LIMIT), LIMIT)
        for weight, bias in self._hidden:
            values = np.tanh(values @ weight + bias)
        weight, bias = self._last
        outputs = values @ weight + bias
        if not self._has_means:
            return self._choose(outputs, mask)
        if not self._logit_count:
            return self._draw(outputs)
        logits, means = np.hsplit(outputs, [self._logit_count])
        actions, log_probabilities = zip(self._choose(logits, mask), self._draw(means), strict=True)
        return np.hstack(actions, dtype=np.float32), np.add(*log_probabilities)

    def _choose(self, outputs: Array, mask: Array | None) -> tuple[Array, Array]:
        if mask is not None:
            outputs = np.where(mask[:, self._places], outputs, -np.inf)
        logits = outputs.reshape(-1, *self._padding.shape)
        if self._is_padded:
            logits += self._padding
        actions = (logits + self._rng.gumbel(size=logits.shape)).argmax(2)
        by_choice = logits.reshape(actions.size, -1)
        chosen = by_choice[np.arange(actions.size), actions.ravel()]
        inverses = np.exp(by_choice - chosen[:, None]).sum(1)  # of the probabilities
        negative_log_probabilities = np.log(inverses).reshape(actions.shape)
        return actions, -negative_log_probabilities.sum(1)

    def _draw(self, means: Array) -> tuple[Array, Array]:
        noise = self._rng.standard_normal(means.shape, np.float32)
        log_scale = self._log_deviation.sum() + means.shape[1] * math.log(2 * math.pi) / 2
        return means + noise * np.exp(self._log_deviation), -(noise * noise).sum(1) / 2 - log_scale


def _arrays(*tensors: torch.Tensor) -> list[Array]:
    return [tensor.detach().numpy().copy() for tensor in tensors]
