"""Which Boxes are images, and reading them with their channels first, without torch."""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

import asyncrl

_SMALLEST_IMAGE = 5  # pixels a side


class ImageLayout(NamedTuple):
    channels_last: bool
    size: tuple[int, ...]
    """Height and width."""


def image_layout(box: spaces.Box, channel_axis: str) -> ImageLayout | None:
    """None unless the Box is an image: (H, W) of bytes, (C, H, W), (H, W, C), or a stack."""
    shape = box.shape
    if len(shape) < 2 or (len(shape) == 2 and box.dtype not in (np.uint8, np.bool)):
        return None
    channels_last = len(shape) > 2 and _has_channels_last(shape, channel_axis)
    size = shape[-3:-1] if channels_last else shape[-2:]
    return ImageLayout(channels_last, size) if min(size) >= _SMALLEST_IMAGE else None


def _has_channels_last(shape: tuple[int, ...], channel_axis: str) -> bool:
    first, middle, last = shape[-3:]
    if channel_axis in ("first", "last"):
        return channel_axis == "last"
    if channel_axis == "shorter":
        return last < first
    if middle in (first, last) and middle >= _SMALLEST_IMAGE:
        return first == middle  # The picture is the square. A cube is read as Gymnasium has it.
    return last <= first


def image_reader(box: spaces.Box, layout: ImageLayout) -> Callable[[Any], NDArray[Any]]:
    shape, (channels_last, size) = box.shape, layout
    is_bytes = box.dtype in (np.uint8, np.bool)
    dtype = np.uint8 if is_bytes else np.float32

    def read(values: Any) -> NDArray[Any]:
        images = rows_of(values, shape)
        if is_bytes and images.dtype.char not in "B?":
            for image in images:
                _check_fits_bytes(image, box)
        images = np.moveaxis(images, -1, -3) if channels_last else images
        return np.asarray(images, dtype, order="C").reshape(len(images), -1, *size)

    return read


def rows_of(values: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    """The values as an array of (rows, *shape). Each may be flattened, or have axes of length 1."""
    joined = values if isinstance(values, np.ndarray) else np.concatenate(values, axis=None)
    if joined.size != len(values) * math.prod(shape):
        raise asyncrl.ConfigError(
            f"the observation has shape {np.shape(values[0])}, but its space declares {shape}"
        )
    return joined.reshape(len(values), *shape)


def _check_fits_bytes(image: NDArray[Any], box: spaces.Box) -> None:
    """Refuse frames that a wrapper has scaled while their space still says bytes."""
    least = image.min()
    most = image.max()
    is_scaled = most <= 1 and (image % 1).any()
    if is_scaled or least < 0 or most >= 256:
        raise asyncrl.ConfigError(
            f"the observation holds {image.dtype} values from {least:g} to {most:g}, which its "
            f"space's {box.dtype} cannot; give bytes, or declare a float32 Box with those bounds"
        )
    if image.dtype.kind == "f":
        _warn_of_floats(image.dtype.name, box.dtype.name)


@functools.cache
def _warn_of_floats(given: str, declared: str) -> None:
    logging.getLogger("asyncrl").warning(
        f"the observation is {given} and its space {declared}, so it is rounded down and divided "
        "by the space's bound; if a wrapper has scaled it, declare a float32 Box with its bounds"
    )
