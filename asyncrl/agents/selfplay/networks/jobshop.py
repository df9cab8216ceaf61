"""The network for job shops. Each operation gets messages from those of its job and machine."""

import torch
from torch import Tensor, nn

from asyncrl.agents.selfplay.games.jobshop import LONGEST_OPERATION

_INPUTS = 10
_FAR = 1e3  # later than any time, in longest operations


class ShopFeatures(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(_INPUTS, width), nn.ReLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(_Block(width) for _ in range(layers))
        self.policy = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))
        self.summary = nn.Sequential(nn.Linear(width, width), nn.ReLU())

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        inputs, is_left, is_next, bound = _read(observations.float())
        tokens = self.embed(inputs)
        for block in self.blocks:
            tokens = block(tokens, is_left)
        logits = self.policy((tokens * is_next).sum(2))[:, :, 0]
        summary = self.summary(_mean_over(tokens, is_left, (1, 2))[:, 0, 0])
        usual_bound = 0.42 * sum(observations.shape[1:3])
        overall = torch.stack([4 * (bound - usual_bound), 4 * is_left.mean((1, 2, 3))], 1)
        return logits, torch.cat([overall, summary], 1)


def _read(observations: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each operation's inputs, whether it is left and whether next, and a bound on the makespan."""
    time, before, placed, job_free, machine_free, contends = observations.unbind(3)
    is_left = before >= placed
    is_next = before == placed
    # The earliest that an operation can start, and the work that its job has after it.
    head = torch.maximum(job_free + before - placed, machine_free) / LONGEST_OPERATION
    tail = (time.sum(2, keepdim=True) - before - time) / LONGEST_OPERATION
    time = time * is_left / LONGEST_OPERATION
    machine_start = head.masked_fill(~is_left, _FAR).amin(1, keepdim=True)
    least_tail = tail.masked_fill(~is_left, _FAR).amin(1, keepdim=True)
    load = time.sum(1, keepdim=True)
    by_machine = (machine_start + load + least_tail) * is_left
    by_job = torch.where(is_left, head + time + tail, job_free / LONGEST_OPERATION)
    bound = torch.maximum(by_machine, by_job).amax((1, 2), keepdim=True)
    now = machine_start.amin(2, keepdim=True)
    idle = head - machine_free / LONGEST_OPERATION
    slack = [bound - by_job, bound - by_machine]
    columns = [2 * time, head - now, tail, load.expand_as(time), idle, *slack]
    columns += [2 * is_next * contends, is_next, (bound - now).expand_as(time) / 2]
    inputs = torch.stack(columns, 3) * is_left[..., None]
    return inputs, is_left[..., None].float(), is_next[..., None].float(), bound.flatten()


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.say = nn.Sequential(nn.Linear(width, width), nn.ReLU())
        self.from_job, self.from_machine, self.from_all = (
            nn.Linear(width, width, bias=False) for _ in range(3)
        )
        self.merge = nn.Linear(width, width)

    def forward(self, tokens: Tensor, is_left: Tensor) -> Tensor:
        said = self.say(tokens) * is_left
        heard = self.from_job(said.mean(2, keepdim=True))
        heard = heard + self.from_all(_mean_over(said, is_left, (1, 2)))
        heard = heard + self.from_machine(said.amax(1, keepdim=True))
        return tokens + self.merge((tokens + heard).relu())


def _mean_over(tokens: Tensor, is_left: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The mean over the operations that are left. An observation always has at least one."""
    return (tokens * is_left).sum(axes, keepdim=True) / is_left.sum(axes, keepdim=True)
