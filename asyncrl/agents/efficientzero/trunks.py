"""The parts of the model that make hidden states: dense for vectors, residual for images."""

import torch
from torch import Tensor, nn

_LARGEST_PLAIN_IMAGE = 32  # pixels a side; larger ones are shrunk 16 times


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
            rows, columns = -(-rows // 16), -(-columns // 16)
        self.size, self._actions = width * rows * columns, actions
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
