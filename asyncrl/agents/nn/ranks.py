"""Making several learners compute what one would, from their shards of one batch.

Every rank must make the same calls in the same order, whatever its shard holds. So a rank that has
no rows computes on stand-ins, and is *idle*: it adds zeros to every sum.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

import asyncrl

_MOST_THROUGH_RANK_0 = 100_000
"""So few values are summed sooner by rank 0, in two hops, than by gloo's ring, in two a rank."""


class Shard(NamedTuple):
    """A rank's place among the rows of all ranks."""

    first: int
    size: int
    total: int

    def of(self, whole: NDArray[Any]) -> NDArray[Any]:
        return whole[self.first : self.first + self.size]


@dataclasses.dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    is_idle: bool = False

    def idle(self, is_idle: bool) -> "Ranks":
        return dataclasses.replace(self, is_idle=True) if is_idle else self

    def share(self, total: int, name: str) -> int:
        """This rank's part of the setting `name`."""
        if total < self.count:
            raise asyncrl.ConfigError(
                f"settings.{name} is {total}, which {self.count} learners cannot share; "
                "raise it, or lower learner.processes"
            )
        return len(range(self.rank, total, self.count))

    def sum(self, values: Tensor) -> Tensor:
        if self.count == 1:
            return values
        total = values.detach().clone(memory_format=torch.contiguous_format)
        if self.is_idle:
            total.zero_()
        if total.numel() > _MOST_THROUGH_RANK_0 or not total.is_cpu:
            dist.all_reduce(total)
            return total
        return self._sum_through_rank_0(total)

    def _sum_through_rank_0(self, own: Tensor) -> Tensor:
        """By plain messages, since gloo hands each collective to another thread and back."""
        if self.rank:
            total = torch.empty_like(own)
            _wait_for([dist.irecv(total, 0), dist.isend(own, 0)])
            return total
        others = {rank: torch.empty_like(own) for rank in range(1, self.count)}
        _wait_for([dist.irecv(part, rank) for rank, part in others.items()])
        total = functools.reduce(Tensor.add_, others.values(), own)
        _wait_for([dist.isend(total, rank) for rank in others])
        return total

    def mean(self, value: Tensor, rows: int) -> Tensor:
        """The mean over all ranks' rows, from the mean over this rank's."""
        if self.count == 1:
            return value
        weighted = self.sum(rows * torch.cat([value.flatten(), value.new_ones(1)]))
        return (weighted[:-1] / weighted[-1]).view(value.shape)

    def shard(self, size: int) -> Shard:
        if self.count == 1:
            return Shard(0, size, size)
        sizes = self.sum(size * (torch.arange(self.count) == self.rank)).tolist()
        return Shard(sum(sizes[: self.rank]), sizes[self.rank], sum(sizes))

    def joined(self, values: NDArray[Any]) -> tuple[NDArray[Any], Shard]:
        """All ranks' rows, one rank's after the other's, and this rank's place among them."""
        shard = self.shard(len(values))
        if self.count == 1:
            return values, shard
        whole = np.zeros((shard.total, *values.shape[1:]), values.dtype)
        shard.of(whole)[:] = values[: shard.size]
        return self.sum(torch.from_numpy(whole)).numpy(), shard

    def moments(self, values: Tensor) -> tuple[int, Tensor, Tensor]:
        """The count, the mean and the variance of all ranks' rows."""
        if self.count == 1:
            return len(values), values.mean(0), values.var(0, correction=0)
        count = self.shard(len(values)).total
        mean = self.sum(values.sum(0) / count)
        return count, mean, self.sum((values - mean).square().sum(0) / count)

    def merge_gradients(self, parameters: Sequence[Tensor], rows: int) -> None:
        """Turn the gradients of each rank's summed loss into those of the mean over all rows.

        A parameter that no rank has used keeps having no gradient, so the optimiser skips it.
        """
        trained = [one for one in parameters if one.requires_grad]
        counts = [rows, *(one.grad is not None for one in trained)]
        gradients = [torch.zeros_like(one) if one.grad is None else one.grad for one in trained]
        flat = [*map(torch.flatten, gradients), torch.tensor(counts, device=trained[0].device)]
        summed = self.sum(torch.cat(flat).float())
        total, *uses = summed[-len(counts) :].tolist()
        *means, _ = summed.div_(total).split(list(map(len, flat)))
        for one, gradient, mean, used in zip(trained, gradients, means, uses, strict=True):
            one.grad = gradient.copy_(mean.view_as(one)) if used else None

    @contextlib.contextmanager
    def training(self, network: nn.Module, rows: int) -> Iterator[None]:
        """For passes in training mode: batch norms see all ranks' rows, and buffers stay equal."""
        if self.count == 1 or not (before := _buffers_of(network)):
            yield
            return
        before = {name: buffer.clone() for name, buffer in before.items()}
        with _SharedBatchNorms(self):
            yield
        after = _buffers_of(network)
        # For each buffer, its new values and whether they have changed.
        pairs = [
            torch.stack([after[n].real, after[n] != old]).double() for n, old in before.items()
        ]
        flat = self.mean(torch.cat([one.flatten() for one in pairs]), rows)
        for name, merged in zip(before, flat.split([one.numel() for one in pairs]), strict=True):
            buffer = after[name].data  # The backward pass must not take this for a change.
            mean, changed = merged.view(2, *buffer.shape)
            mean = mean if buffer.is_floating_point() else mean.round()
            buffer.copy_(buffer.where(changed == 0, mean.to(buffer.dtype)))


ALONE = Ranks()


def ranks_of(learner: asyncrl.Learner) -> Ranks:
    return Ranks(learner.rank, learner.ranks)


def _wait_for(messages: list[Any]) -> None:
    for message in messages:
        message.wait()


def _buffers_of(network: nn.Module) -> dict[str, Tensor]:
    """The buffers that are published."""
    published = network.state_dict()
    return {name: buffer for name, buffer in network.named_buffers() if name in published}


class _SharedBatchNorms(torch.overrides.TorchFunctionMode):
    """torch's own `SyncBatchNorm` needs a GPU, and would replace the layers of a user's network."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.batch_norm and kwargs["training"]:
            function = self._batch_norm
        return function(*args, **kwargs or {})

    def _batch_norm(
        self,
        values: Tensor,
        running_mean: Tensor | None,
        running_variance: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        rows = values.movedim(1, -1).float()
        flat = rows.flatten(0, -2)
        sums = _Sum.apply(torch.cat([flat.sum(0), flat.new_full([1], len(flat))]), self._ranks)
        count = sums[-1].detach()
        mean = sums[:-1] / count
        variance = _Sum.apply((flat - mean).square().sum(0), self._ranks) / count
        if running_mean is not None and running_variance is not None:
            unbiased = variance * count / (count - 1)
            for running, new in (running_mean, mean), (running_variance, unbiased):
                running.lerp_(new.detach().to(running.dtype), momentum)
        rows = (rows - mean) * (variance + eps).rsqrt()
        rows = rows if weight is None else rows * weight
        rows = rows if bias is None else rows + bias
        return rows.movedim(-1, 1).to(values.dtype).contiguous()


class _Sum(torch.autograd.Function):
    """Every rank's loss depends on the sum, so their gradients add up too."""

    @staticmethod
    def forward(context: Any, values: Tensor, ranks: Ranks) -> Tensor:
        context.ranks = ranks
        return ranks.sum(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.ranks.sum(gradient), None
