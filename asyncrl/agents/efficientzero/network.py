"""EfficientZero's model."""

import torch
from torch import Tensor, nn

import asyncrl
from asyncrl.agents.efficientzero.playing import Frames
from asyncrl.agents.efficientzero.settings import Settings
from asyncrl.agents.nn.encoders import mark

_SLOPE = 0.001

_LARGEST_PLAIN_IMAGE = 32  # pixels a side; larger ones are shrunk 16 times


class Network(nn.Module):
    """`initial` and `recurrent` are for searches. The learner uses the parts, which give logits."""

    def __init__(self, config: asyncrl.Config) -> None:
        super().__init__()
        settings: Settings = config.settings
        frames = Frames(*config.spaces(), config.env.channel_axis)
        if frames.is_revised:
            mark(self, "env_channel_axis")
        atoms = 2 * settings.support + 1
        stacked = (settings.frames * frames.shape[0], *frames.shape[1:])
        self.scale, self.actions = frames.scale, frames.actions
        self.trunk = (
            ImageTrunk(stacked, frames.actions, settings.width)
            if stacked[1:]
            else DenseTrunk(stacked[0], frames.actions, settings.width)
        )
        self.policy = _head(self.trunk.summary_size, settings.width, frames.actions)
        self.value = _head(self.trunk.summary_size, settings.width, atoms)
        self.lstm = nn.LSTMCell(self.trunk.summary_size, settings.lstm_width)
        self.prefix = _head(settings.lstm_width, settings.width, atoms)

    def initial(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From frames of (rows, frames, ...), the hidden state, the policy logits and the value."""
        hidden = self.represent(frames)
        summary = self.trunk.summarise(hidden)
        return hidden, self.policy(summary), number_of(self.value(summary))

    def recurrent(self, hidden: Tensor, actions: Tensor, memory: Tensor) -> tuple[Tensor, ...]:
        """After an action: the next hidden state, logits, value, value prefix and LSTM state."""
        hidden = self.trunk.advance(hidden, actions)
        summary = self.trunk.summarise(hidden)
        prefix, memory = self.remember(summary, memory)
        numbers = number_of(torch.stack([self.value(summary), prefix]))
        return hidden, self.policy(summary), numbers[0], numbers[1], memory

    def represent(self, frames: Tensor) -> Tensor:
        return self.trunk.represent(frames.flatten(1, 2).float() / self.scale)

    def remember(self, summary: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        output, cell = self.lstm(summary, None if memory is None else memory.unbind(1))
        return self.prefix(output), torch.stack([output, cell], 1)


def _head(inputs: int, width: int, outputs: int) -> nn.Module:
    """A head whose output starts at zero, so that the first searches are not misled by noise."""
    last = nn.Linear(width, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU(), last)


def two_hot(numbers: Tensor, support: int) -> Tensor:
    squashed = numbers.sign() * ((numbers.abs() + 1).sqrt() - 1) + _SLOPE * numbers
    atoms = torch.arange(-support, support + 1, device=numbers.device)
    return (1 - (squashed.clamp(-support, support)[..., None] - atoms).abs()).clamp(min=0)


def number_of(logits: Tensor) -> Tensor:
    """The inverse of `two_hot`, for logits. Written so that it loses no digits near 0."""
    support = logits.shape[-1] // 2
    atoms = torch.arange(-support, support + 1, device=logits.device)
    squashed = (logits.float().softmax(-1) * atoms).sum(-1)
    size = squashed.abs()
    rise = 1 + 2 * _SLOPE
    root = 2 * size / (rise + (rise**2 + 4 * _SLOPE * size).sqrt())  # √(|x| + 1) − 1
    return squashed.sign() * root * (root + 2)


class DenseTrunk(nn.Module):
    def __init__(self, inputs: int, actions: int, width: int) -> None:
        super().__init__()
        self.size, self._actions = width, actions
        self.represent = nn.Sequential(*_dense(inputs, width), nn.LayerNorm(width))
        self.change, self.norm = nn.Sequential(*_dense(width + actions, width)), nn.LayerNorm(width)
        self.summarise = nn.Identity()
        self.summary_size = width

    def advance(self, hidden: Tensor, actions: Tensor) -> Tensor:
        chosen = nn.functional.one_hot(actions, self._actions)
        return self.norm(hidden + self.change(torch.cat([hidden, chosen], 1)))


class ImageTrunk(nn.Module):
    def __init__(self, shape: tuple[int, ...], actions: int, width: int) -> None:
        super().__init__()
        channels, rows, columns = shape
        layers = [_conv(channels, width), nn.ReLU()]
        if max(rows, columns) > _LARGEST_PLAIN_IMAGE:
            half = max(1, width // 2)
            layers = [_conv(channels, half, 2), nn.ReLU(), _Residual(half)]
            layers += [_conv(half, width, 2), nn.ReLU(), _Residual(width)]
            layers += [nn.AvgPool2d(3, 2, 1), _Residual(width), nn.AvgPool2d(3, 2, 1)]
            rows = -(-rows // 16)
            columns = -(-columns // 16)
        self.size = width * rows * columns
        self._actions = actions
        self.represent = nn.Sequential(*layers, _Residual(width))
        self.change, self.refine = _conv(width + 1, width), _Residual(width)
        self.summarise = nn.Sequential(
            _Residual(width), nn.Conv2d(width, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()
        )
        self.summary_size = 16 * rows * columns

    def advance(self, hidden: Tensor, actions: Tensor) -> Tensor:
        plane = (actions / self._actions)[:, None, None, None].expand_as(hidden[:, :1])
        return self.refine((hidden + self.change(torch.cat([hidden, plane], 1))).relu())


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.change = nn.Sequential(_conv(width, width), nn.ReLU(), _conv(width, width))

    def forward(self, planes: Tensor) -> Tensor:
        return (planes + self.change(planes)).relu()


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
    )


def _dense(inputs: int, width: int) -> list[nn.Module]:
    return [nn.Linear(inputs, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)]
